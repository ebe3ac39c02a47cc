"""`spawn --each`: a guest, and one worker for each line of a list."""
