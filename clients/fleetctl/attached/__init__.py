"""Staying with a run: its progress, its questions and its end."""
