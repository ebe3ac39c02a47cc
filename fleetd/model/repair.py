"""A conversation without the part that the server objects to."""

from typing import Any

from msgspec.structs import replace

from fleetd.model.entries import Entry, Role, raw_blocks

IMAGES_KEPT = 20
"""The API allows larger images in a request that has no more than this."""


def answered(history: list[Entry]) -> list[Entry]:
    """The history up to its last response. The server has accepted all that came before that."""
    last = next((i for i in reversed(range(len(history))) if history[i].role is Role.ASSISTANT), -1)
    return history[: last + 1]


def without_images(history: list[Entry], *, too_many: bool) -> tuple[list[Entry], int]:
    """Returns the history, and how many images it lost.

    If there are too many, the oldest go. Otherwise the suspects are those that the server has not accepted yet, if any.
    """
    counts = [_images_in(entry.decoded()) if entry.role is Role.USER else 0 for entry in history]
    holders = [i for i, count in enumerate(counts) if count]
    if too_many:
        chosen, room = list(holders), min(IMAGES_KEPT, sum(counts) // 2)
        while chosen and counts[chosen[-1]] <= room:
            room -= counts[chosen.pop()]
    else:
        accepted = len(answered(history))
        chosen = [i for i in holders if i >= accepted] or holders
    return _strip_images(history, chosen, "the API refused it")


def without_any_image(history: list[Entry]) -> tuple[list[Entry], int]:
    """The same, for a model that cannot see."""
    holders = [i for i, entry in enumerate(history) if entry.role is Role.USER and _images_in(entry.decoded())]
    return _strip_images(history, holders, "this model cannot see images")


def _strip_images(history: list[Entry], chosen: list[int], why: str) -> tuple[list[Entry], int]:
    if not chosen:
        return history, 0
    count = sum(_images_in(history[i].decoded()) for i in chosen)
    changed = list(history)
    for i in chosen:
        changed[i] = replace(history[i], blocks=raw_blocks(_imageless(history[i].decoded(), why)), bound=0)
    # A thinking block is bound to all that came before it, so those after a change must go too.
    return changed[: chosen[0]] + without_thinking(changed[chosen[0] :]), count


def without_thinking(history: list[Entry]) -> list[Entry]:
    def plain(entry: Entry) -> Entry:
        kept = [
            raw for raw, block in zip(entry.blocks, entry.decoded(), strict=True) if "thinking" not in block["type"]
        ]
        return entry if len(kept) == len(entry.blocks) else replace(entry, blocks=kept)

    return [plain(entry) if entry.role is Role.ASSISTANT else entry for entry in history]


def _images_in(blocks: list[dict[str, Any]]) -> int:
    inner = (parts for block in blocks if isinstance(parts := block.get("content"), list))
    return sum(block["type"] == "image" for block in blocks) + sum(map(_images_in, inner))


def _imageless(blocks: list[dict[str, Any]], why: str) -> list[dict[str, Any]]:
    def plain(block: dict[str, Any]) -> dict[str, Any]:
        if isinstance(parts := block.get("content"), list):
            return {**block, "content": _imageless(parts, why)}
        if block["type"] == "image":
            return {"type": "text", "text": f"[An image was left out here, because {why}.]"}
        return block

    return list(map(plain, blocks))
