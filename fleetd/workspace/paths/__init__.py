"""Paths in a workspace: where a tool may reach, what git ignores, and safe ways to open and replace files."""
