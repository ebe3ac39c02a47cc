"""Where tools keep what they have downloaded. Each entry is the part of a tool's folder that holds no credentials."""

import hashlib
import os

from msgspec import Struct

from fleetd.workspace.paths.names import within
from fleetd.workspace.sandbox.command import Command

_GRADLE = ("gradlew", "build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts")
# Where credentials are usually kept, from the home folder.
_CREDENTIALS = (
    ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", ".config", ".local/share/keyrings",
    ".local/share/uv/credentials", ".cargo/credentials.toml", ".gradle/gradle.properties", ".m2/settings.xml",
    ".ivy2/.credentials", ".sbt/.credentials", ".gem/credentials", ".composer/auth.json", ".nuget/NuGet",
    ".bundle/config", ".cache/huggingface/token", ".terraform.d/credentials.tfrc.json",
)  # fmt: skip


class Cache(Struct, frozen=True):
    name: str
    path: str
    readable: bool = False  # its tool can work from it without writing to it
    variable: str | None = None  # the variable that moves it
    kept: bool = True  # the sandbox has a copy of its own, even where the person has none or there are no overlays
    copied_for: tuple[str, ...] = ()  # with no overlays, a project that has one of these files gets a real copy


def caches_of(command: Command) -> list[Cache]:
    place = command.place
    cache, cargo = place("XDG_CACHE_HOME", ".cache"), place("CARGO_HOME", ".cargo")
    go, gradle = place("GOPATH", "go").partition(":")[0], place("GRADLE_USER_HOME", ".gradle")
    poetry = place("POETRY_CACHE_DIR", f"{cache}/pypoetry")
    downloads = {
        "pre-commit": place("PRE_COMMIT_HOME", f"{cache}/pre-commit"),
        "playwright": place("PLAYWRIGHT_BROWSERS_PATH", f"{cache}/ms-playwright"),
        "cypress": place("CYPRESS_CACHE_FOLDER", f"{cache}/Cypress"),
        "puppeteer": place("PUPPETEER_CACHE_DIR", f"{cache}/puppeteer"),
        "poetry-environments": place("POETRY_VIRTUALENVS_PATH", f"{poetry}/virtualenvs"),
        "poetry-artifacts": f"{poetry}/artifacts",
        "poetry-cache": f"{poetry}/cache",
        "yarn-berry": os.path.expanduser("~/.yarn/berry/cache"),
        "bun": place("BUN_INSTALL", ".bun") + "/install/cache",
        "nuget": place("NUGET_PACKAGES", ".nuget/packages"),
        "coursier": f"{cache}/coursier",
    }
    for path in map(os.path.expanduser, command.more_caches):
        downloads[f"own-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"] = path
    return [
        Cache("uv", place("UV_CACHE_DIR", f"{cache}/uv"), variable="UV_CACHE_DIR"),
        Cache("pip", place("PIP_CACHE_DIR", f"{cache}/pip")),
        Cache("npm", place("NPM_CONFIG_CACHE", ".npm") + "/_cacache", readable=True),
        Cache("corepack", f"{cache}/node/corepack", readable=True),
        Cache("pnpm", place("XDG_DATA_HOME", ".local/share") + "/pnpm/store"),
        Cache("yarn", f"{cache}/yarn"),
        Cache("cargo-registry", f"{cargo}/registry", readable=True),
        Cache("cargo-git", f"{cargo}/git", readable=True),
        Cache("go-modules", place("GOMODCACHE", f"{go}/pkg/mod"), readable=True),
        Cache("go-build", place("GOCACHE", f"{cache}/go-build")),
        Cache("maven", os.path.expanduser("~/.m2/repository"), readable=True),
        Cache("gradle-modules", f"{gradle}/caches/modules-2", kept=False, copied_for=_GRADLE),
        Cache("gradle-wrapper", f"{gradle}/wrapper", kept=False, copied_for=_GRADLE),
        Cache("gradle-jdks", f"{gradle}/jdks", kept=False, copied_for=_GRADLE),
        *(Cache(name, path, readable=True, kept=False) for name, path in downloads.items()),
    ]


def check_added(path: str) -> None:
    """Raise ValueError unless the config file may add this folder to the table."""
    if "\0" in path or not path.startswith(("/", "~/")):
        raise ValueError(f"caches: {path!r} must begin with / or ~/")
    real = os.path.realpath(os.path.expanduser(path))
    for name in _CREDENTIALS:
        if within(real, secret := os.path.realpath(os.path.expanduser(f"~/{name}"))) or within(secret, real):
            raise ValueError(f"caches: {path} could expose credentials (~/{name}). Name only the folder of downloads")
