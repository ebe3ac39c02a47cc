"""The rules, with no I/O.

A rule changes one tree without awaiting and marks what it touched. `advance` then draws the consequences, and the
runtime takes the changed records to the journal together.
"""
