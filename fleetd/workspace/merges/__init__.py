"""Recording the files of a checkout, merging two of them, and writing the result into a folder."""
