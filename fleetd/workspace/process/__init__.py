"""Starting programs and helper processes, and making sure that none of them is left behind."""
