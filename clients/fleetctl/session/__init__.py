"""What every client that stays with an agent shares: slash commands, approvals and top-ups, and leases."""
