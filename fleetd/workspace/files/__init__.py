"""The file tools (`read`, `write`, `edit`, `glob` and `grep`), and a project's instructions for agents."""
