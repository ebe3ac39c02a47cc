"""The file tools (`read`, `write`, `edit`, `glob` and `grep`)."""
