"""What makes the rules happen: the write path, the reconciler, the agent loop, timers and events."""
