"""The live tree: each agent's fuel, state, action, steps and spend, under a bar for its wallet."""
