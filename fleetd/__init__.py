"""The fleetd daemon."""
