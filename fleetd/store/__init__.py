"""The journal: one SQLite file, which is the source of truth."""
