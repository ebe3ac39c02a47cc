"""`fleetctl demo`: the real daemon and the real tools, with a scripted model."""
