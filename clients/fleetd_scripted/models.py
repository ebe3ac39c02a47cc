"""What each model accepts, as the Models API reports it."""

import re

from fleetd_scripted.script import Json

_EFFORTS = ("low", "medium", "high", "xhigh", "max")


def efforts_of(model: str) -> tuple[str, ...]:
    """Haiku 4.5 and Sonnet 4.5 take neither effort nor adaptive thinking, and the 4.6 models take no `xhigh`."""
    if re.search(r"(haiku|sonnet)-4[-.]5", model):
        return ()
    return tuple(effort for effort in _EFFORTS if effort != "xhigh" or not re.search(r"-4[-.]6", model))


def capabilities_of(model: str) -> Json:
    efforts = efforts_of(model)
    return {
        "thinking": {"supported": True, "types": {"adaptive": {"supported": bool(efforts)}}},
        "effort": {"supported": bool(efforts), **{effort: {"supported": effort in efforts} for effort in _EFFORTS}},
    }
