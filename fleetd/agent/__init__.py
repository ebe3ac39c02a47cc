"""The loop that every agent runs: its steps, its paid requests, its compaction, and what fleetd says to it."""
