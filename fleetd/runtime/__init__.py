"""Carries out the rules: the one write path, the reconciler, timers, events, and each tree's files and servers."""
