"""The list of models to choose from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fleetctl.term import sanitise
from fleetctl.term.layout import cells, clip

if TYPE_CHECKING:
    from fleetctl.term.screen import Screen
    from fleetd.protocol.results import OfferedModel


def price(model: OfferedModel) -> str:
    return "no known price" if model.input is None else f"${model.input:g} in, ${model.output:g} out"


def model_rows(models: list[OfferedModel], current: str, screen: Screen, width: int) -> list[str]:
    """A star marks the `current` model."""
    names = [sanitise.one_line(model.name) for model in models]
    widest, rows = max(map(cells, names), default=0), []
    for name, model in zip(names, models, strict=True):
        row = clip(
            f"{'*' if model.name == current else ' '} {name}{' ' * (widest - cells(name))}  {price(model)}", width
        )
        rows.append(screen.bold(row) if model.name == current else row)
    return [*rows, screen.dim(clip("Prices are for a million tokens.", width))]
