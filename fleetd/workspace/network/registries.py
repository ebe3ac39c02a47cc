"""What `packages` stands for: the registries that the person's package managers are set to use."""

import configparser
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fleetd.fleet.hosts import Host, canonical_name
from fleetd.protocol.toolchain import without_credentials
from fleetd.workspace.paths.names import within

_PYPI, _NPM = "https://pypi.org", "https://registry.npmjs.org"
_CRATES, _MAVEN = "https://index.crates.io", "https://repo.maven.apache.org"
# These registries serve their files from other hosts.
_DOWNLOADS = {
    "pypi.org": ("files.pythonhosted.org",),
    "test.pypi.org": ("test-files.pythonhosted.org",),
    "index.crates.io": ("static.crates.io",),
    "registry.npmjs.org": ("registry.yarnpkg.com",),
    "repo.maven.apache.org": ("repo1.maven.org",),
    "plugins.gradle.org": ("plugins-artifacts.gradle.org",),
    "rubygems.org": ("index.rubygems.org",),
}
_URL = re.compile(r"""https?://[^\s,|"'<>]+""")
_SYSTEM = "/etc"


class _Settings:
    """The tree's variables and the owner's files. A file that an agent could have written counts as missing."""

    def __init__(self, env: Mapping[str, str], workspaces: Iterable[str]) -> None:
        self.env = {name.upper(): value for name, value in env.items() if value}
        self.home, self._workspaces = os.path.expanduser("~"), list(workspaces)
        self.config = self.env.get("XDG_CONFIG_HOME", f"{self.home}/.config")

    def text(self, path: str) -> str:
        steps = [os.path.realpath(step) for step in (Path(path), *Path(path).parents)]
        if os.path.isabs(path) and not any(within(step, folder) for step in steps for folder in self._workspaces):
            with suppress(OSError, ValueError):
                return Path(path).read_text(encoding="utf-8-sig") if os.path.isfile(path) else ""
        return ""

    def toml(self, path: str) -> dict[str, Any]:
        with suppress(ValueError):
            return tomllib.loads(self.text(path))
        return {}

    def pairs(self, *paths: str) -> dict[str, str]:
        """The lines of the form `key=value` or `key: value`. A later file overrides an earlier one."""
        text = "\n".join(map(self.text, paths))
        return dict(re.findall(r"^[ \t]*([^\s#;=]+?)[ \t]*(?:=|: )[ \t]*(\S*)", text, re.MULTILINE))


def registries(env: Mapping[str, str], workspaces: Iterable[str]) -> dict[str, list[Host]]:
    """Each package manager's hosts. This reads files, so it blocks."""
    settings, found = _Settings(env, workspaces), {}
    for tool, read in _READERS.items():
        values = []
        with suppress(AttributeError, TypeError, configparser.Error):  # The tool could not use such settings either.
            for value in read(settings):
                values.append(str(value))
        found[tool] = list(dict.fromkeys(host for value in values for host in _hosts_in(value)))
    return found


def _hosts_in(value: str) -> Iterator[Host]:
    for url in _URL.findall(without_credentials(value)):
        with suppress(ValueError):
            parts = urlsplit(url)
            name = canonical_name(parts.hostname or "")
            yield Host(name, parts.port or (443 if parts.scheme == "https" else 80))
            yield from (Host(other, 443) for other in _DOWNLOADS.get(name, ()))


def _pip(settings: _Settings) -> Iterator[object]:
    parser = configparser.RawConfigParser(strict=False)
    folders = (f"{_SYSTEM}/xdg/pip", _SYSTEM, f"{settings.home}/.pip", f"{settings.config}/pip")
    for folder in folders:
        with suppress(configparser.Error):
            parser.read_string(settings.text(f"{folder}/pip.conf"))
    sections = (parser[name] for name in ("global", "install") if name in parser)
    keys = {key.replace("-", "_").upper(): value for section in sections for key, value in section.items()}
    for key, default in (("INDEX_URL", _PYPI), ("EXTRA_INDEX_URL", ""), ("FIND_LINKS", "")):
        yield settings.env.get(f"PIP_{key}") or keys.get(key, default)


def _uv(settings: _Settings) -> Iterator[object]:
    env, file = settings.env, settings.toml(f"{_SYSTEM}/uv/uv.toml") | settings.toml(f"{settings.config}/uv/uv.toml")
    tables, indexes = (file, file.get("pip", {})), file.get("index", [])
    defaults = [env.get("UV_DEFAULT_INDEX"), env.get("UV_INDEX_URL")]
    defaults += (*(index.get("url") for index in indexes if index.get("default")), file.get("index-url"), _PYPI)
    yield next(filter(None, defaults))
    yield from (env.get("UV_INDEX"), env.get("UV_EXTRA_INDEX_URL"), tables[1].get("index-url"))
    yield from (index.get("url") for index in indexes if not index.get("default"))
    yield from (url for table in tables for key in ("extra-index-url", "find-links") for url in table.get(key, ()))


def _npm(settings: _Settings) -> Iterator[object]:
    """pnpm, Yarn and Bun read npm's settings too."""
    keys = settings.pairs(f"{_SYSTEM}/npmrc", f"{settings.home}/.npmrc", f"{settings.config}/pnpm/rc")
    yield settings.env.get("NPM_CONFIG_REGISTRY") or keys.get("registry", _NPM)
    yield from (value for key, value in keys.items() if key.endswith(":registry"))
    yield settings.env.get("COREPACK_NPM_REGISTRY")
    yield settings.pairs(f"{settings.home}/.yarnrc.yml").get("npmRegistryServer")


def _cargo(settings: _Settings) -> Iterator[object]:
    file = settings.toml(f"{settings.env.get('CARGO_HOME', f'{settings.home}/.cargo')}/config.toml")
    sources = file.get("source", {})
    replacement = sources.get("crates-io", {}).get("replace-with")
    yield sources.get(replacement, {}).get("registry") if replacement else _CRATES
    yield from (registry.get("index") for registry in file.get("registries", {}).values())


def _go(settings: _Settings) -> Iterator[object]:
    keys = settings.pairs(f"{settings.config}/go/env") | settings.env
    yield keys.get("GOPROXY", "https://proxy.golang.org")
    sums = keys.get("GOSUMDB", "sum.golang.org")
    yield sums if "://" in sums or sums == "off" else f"https://{sums.partition('+')[0]}"


def _jvm(settings: _Settings) -> Iterator[object]:
    """Gradle does not read Maven's mirrors, so the central repository stays beside them."""
    yield from (_MAVEN, "https://plugins.gradle.org")
    text = re.sub(r"(?s)<!--.*?-->", "", settings.text(f"{settings.home}/.m2/settings.xml"))
    yield from re.findall(r"<url>([^<]*)</url>", text)


def _gem(settings: _Settings) -> Iterator[object]:
    keys = settings.pairs(f"{settings.home}/.bundle/config")
    yield next((value for key, value in keys.items() if key.startswith("BUNDLE_MIRROR__")), "https://rubygems.org")


def _conda(settings: _Settings) -> Iterator[object]:
    text = re.sub(r"#.*", "", settings.text(f"{settings.home}/.condarc"))
    yield from re.findall(r"(?m)^(?:default_|custom_)?channels:.*(?:\n[ -].*)*", text)
    yield settings.pairs(f"{settings.home}/.condarc").get("channel_alias", "https://conda.anaconda.org")


_READERS = {"pip": _pip, "uv": _uv, "npm": _npm, "cargo": _cargo, "go": _go, "jvm": _jvm, "gem": _gem, "conda": _conda}
