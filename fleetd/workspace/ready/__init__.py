"""Making a worktree ready to run: the dependencies, local files and variables that it takes from its checkout."""
