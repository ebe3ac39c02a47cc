"""What `diff` and `undo` work from: a record of each change in a turn, and of who made it.

The workspace is scanned before and after each command or write, so each difference has a known time and author.
All but `watching` blocks, so the daemon calls it through the pool.
"""
