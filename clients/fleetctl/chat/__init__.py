"""`fleetctl chat` and `fleetctl attach`."""
