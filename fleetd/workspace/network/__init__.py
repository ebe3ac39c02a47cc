"""The way from a sandbox to the hosts that its tree may reach."""
