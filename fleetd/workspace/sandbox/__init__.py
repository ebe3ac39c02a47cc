"""Running a shell command: what it may see and change, and how bubblewrap enforces that."""
