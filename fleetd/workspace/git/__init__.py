"""The git commands that fleetd itself runs, and the worktrees that it makes with them."""
