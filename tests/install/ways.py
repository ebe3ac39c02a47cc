"""The ways to install fleetd. Each gets a home folder of its own."""

from itertools import product

WAYS = list(product(("pipx", "uv"), ("wheel", "git")))


def home_of(root, installer, source):
    return root / f"Zoë {installer} {source}"
