"""The models that are on offer, and the one that a name such as `opus` stands for."""

from difflib import get_close_matches

from fleetd.model.prices import identity_of
from fleetd.runtime.parts import Runtime


async def offered(runtime: Runtime, *more: str) -> list[str]:
    """The config file's models, and the newest of Claude's if the default server is used for any of them."""
    settings = runtime.settings.now
    named = [settings.model, settings.worker_model or settings.model, *settings.child_models, *settings.models]
    serves_claude = any("claude" in name for name in settings.models_of_default_server())
    newest = await runtime.catalog.newest() if serves_claude else []
    return list(dict.fromkeys((*named, *newest, *more)))


def chosen(wanted: str, names: list[str]) -> str:
    """The first of these names that belongs to the wanted family, unless one of them is the wanted name itself."""
    of_family = (name for name in names if (identity := identity_of(name.lower())) and identity[0] == wanted.lower())
    return wanted if wanted in names else next(of_family, wanted)


def meant(wanted: str, names: list[str]) -> str | None:
    """The family or the name that was probably mistyped."""
    families = [identity[0] for name in names if (identity := identity_of(name.lower()))]
    close = [] if wanted in names else get_close_matches(wanted.lower(), [*families, *names], 1, 0.75)
    return close[0] if close else None


async def for_new_tree(runtime: Runtime, wanted: str | None) -> str | None:
    """A gateway may have a model of its own that is named `opus`, so only Anthropic's API gets the full name."""
    if wanted and wanted.isalpha() and runtime.transport.endpoint(wanted).is_anthropics:
        return chosen(wanted, await offered(runtime))
    return wanted
