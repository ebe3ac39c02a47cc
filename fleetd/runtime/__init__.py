"""What makes the rules happen: the one write path, the reconciler, timers, events, and what trees hold outside."""
