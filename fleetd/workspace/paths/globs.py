"""The globs of `hide`. They read like the lines of a .gitignore file."""

import os
import re
from functools import lru_cache

from wcmatch import glob

from fleetd.protocol.errors import invalid
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.names import within

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX | glob.BRACE
_ANYWHERE = "**/"
_MOST_FORMS = 10_000


def anchored(pattern: str, folder: str) -> list[str]:
    """A pattern that was given in a real folder, as globs that are absolute or begin with `**/`.

    A bare name matches at any depth.
    `/a/b` could be meant from the folder or from the root, so it is both unless the folder has it.
    """
    if pattern.startswith("!"):
        raise invalid(f"hide: {pattern!r} cannot make an exception. Name only what is to be hidden")
    pattern = re.sub(r"(?:/\*\*)*/*$", "", pattern.strip()) + ("/" if pattern.rstrip("/").endswith("/**") else "")
    if pattern.startswith("~/"):
        return _from(os.path.expanduser("~"), pattern[2:])
    if pattern.startswith(_ANYWHERE):
        return [pattern.rstrip("/")]
    if pattern.strip(".") and "/" not in pattern:
        return [_ANYWHERE + pattern, *_from(folder, pattern)]
    from_root = pattern.startswith("/") and not os.path.lexists(folder + pattern)
    return [*_from(folder, pattern), *(_from("/", pattern) if from_root else ())]


def _from(folder: str, pattern: str) -> list[str]:
    """The start of the pattern may lead through links, and what it leads to is meant too."""
    parts = [part for part in pattern.split("/") if part]
    plain = next((index for index, part in enumerate(parts) if glob.is_magic(part, flags=_FLAGS)), len(parts))
    # A name such as `[id]` may be meant as it is.
    whole = os.path.join(folder, *parts)
    exact: list[tuple[str, list[str]]] = [(whole, [])] if plain < len(parts) and os.path.lexists(whole) else []
    return list(
        dict.fromkeys(
            os.path.join(glob.escape(form(start)), *rest)
            for start, rest in [(os.path.join(folder, *parts[:plain]), parts[plain:]), *exact]
            for form in (os.path.normpath, os.path.realpath)
        )
    )


def existing_in(folder: str, globs: tuple[str, ...]) -> list[str]:
    """The real paths in a folder that the absolute globs match, except for globs that would need a deep search."""
    start = f"{glob.escape(folder)}/"
    shallow = [each for each in globs if each.startswith(start) and "**" not in each]
    for each in shallow:
        lookups.depend_on_unknown() if glob.is_magic(each, flags=_FLAGS) else lookups.depend_on(each)
    return [real for real in map(lookups.realpath, glob.glob(shallow, flags=_FLAGS)) if within(real, folder)]


@lru_cache(maxsize=256)
def compiled(globs: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One expression for absolute paths, and one for relative paths. Each also matches all that is below a match."""

    def either(chosen: list[str]) -> re.Pattern[str]:
        with_contents = [form for each in chosen for form in (each, f"{each.rstrip('/')}/**")]
        return re.compile(
            "|".join(glob.translate(with_contents, flags=_FLAGS, limit=_MOST_FORMS)[0]) if chosen else "(?!)"
        )

    absolute = [each for each in globs if each.startswith("/")]
    return either(absolute), either([each for each in globs if each not in absolute])
