"""What an agent can touch: files, the shell and its sandbox, snapshots, worktrees and MCP servers."""
