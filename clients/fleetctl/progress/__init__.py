"""Showing a run as it goes, for an attached `spawn` and for `agents --watch`."""
