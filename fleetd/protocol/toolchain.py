"""The part of a terminal's environment that commands need, without its secrets."""

import os
import re
from collections.abc import Mapping

CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO",
    "NIX_SSL_CERT_FILE", "PIP_CERT", "CARGO_HTTP_CAINFO",
)  # fmt: skip

# Compared in upper case, because npm and the proxy variables come in both.
_ALLOWED = frozenset((
    *CERTIFICATE_VARIABLES,
    "PATH", "LANG", "LANGUAGE", "TZ", "LOCALE_ARCHIVE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME",
    "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY",
    "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL",
    "VIRTUAL_ENV", "PYTHONPATH", "PYTHONUTF8", "PYTHONDONTWRITEBYTECODE", "PYENV_ROOT", "PYENV_VERSION",
    "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "MAMBA_ROOT_PREFIX",
    "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_TRUSTED_HOST", "PIP_CACHE_DIR",
    "PIP_DISABLE_PIP_VERSION_CHECK",
    "UV_INDEX", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_CACHE_DIR", "UV_PYTHON",
    "UV_PYTHON_INSTALL_DIR", "UV_PYTHON_PREFERENCE", "UV_PROJECT_ENVIRONMENT", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS",
    "NVM_DIR", "NVM_BIN", "NVM_INC", "FNM_DIR", "VOLTA_HOME", "PNPM_HOME", "BUN_INSTALL", "NODE_PATH", "NODE_OPTIONS",
    "NPM_CONFIG_REGISTRY", "NPM_CONFIG_PREFIX", "NPM_CONFIG_CACHE", "COREPACK_NPM_REGISTRY",
    "CARGO_HOME", "CARGO_BUILD_JOBS", "CARGO_BUILD_TARGET", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "RUSTFLAGS",
    "RUST_BACKTRACE",
    "GOROOT", "GOPATH", "GOBIN", "GOMODCACHE", "GOCACHE", "GOFLAGS", "GOPROXY", "GOPRIVATE", "GONOPROXY", "GOSUMDB",
    "GONOSUMDB", "GOTOOLCHAIN", "GOOS", "GOARCH", "CGO_ENABLED", "CGO_CFLAGS", "CGO_LDFLAGS",
    "JAVA_HOME", "MAVEN_HOME", "SDKMAN_DIR", "DOTNET_ROOT", "RBENV_ROOT", "RBENV_VERSION", "GEM_HOME", "GEM_PATH",
    "PRE_COMMIT_HOME", "GRADLE_USER_HOME", "PLAYWRIGHT_BROWSERS_PATH", "CYPRESS_CACHE_FOLDER", "PUPPETEER_CACHE_DIR",
    "POETRY_CACHE_DIR", "POETRY_VIRTUALENVS_PATH", "NUGET_PACKAGES",
    "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "HOMEBREW_PREFIX",
    "CC", "CXX", "AR", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH",
    "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CUDA_HOME",
    "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME",
))  # fmt: skip
_SECRET_PARTS = ("TOKEN", "SECRET", "PASSW", "CREDENTIAL", "APIKEY", "ANTHROPIC")
_SECRET_WORDS = frozenset(("KEY", "AUTH", "PASS"))


def toolchain_env(environ: Mapping[str, str]) -> dict[str, str]:
    """PATH, the locale and the variables that toolchains read. A URL loses its credentials."""
    wanted = (name for name in environ if name.upper() in _ALLOWED)
    # The socket and the journal carry only UTF-8.
    return without_secrets({name: os.fsencode(environ[name]).decode(errors="replace") for name in wanted})


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables whose names do not suggest a secret, with no credentials in their URLs."""
    kept = {}
    for name, value in environ.items():
        if name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") and "://" not in value:
            kept[name] = value.rpartition("@")[2]
        elif not names_a_secret(name):
            kept[name] = without_credentials(value)
    return kept


def names_a_secret(name: str) -> bool:
    upper = name.upper().replace("-", "_")
    return any(part in upper for part in _SECRET_PARTS) or not _SECRET_WORDS.isdisjoint(upper.split("_"))


def without_credentials(text: str) -> str:
    """The text with the user, password and query removed from each URL in it."""
    before, *urls = text.split("://")
    return "://".join((before, *map(_url_without_credentials, urls)))


def _url_without_credentials(rest: str) -> str:
    """`rest` follows a `://`, and may go on into the next entry of a list."""
    # A password may hold an unescaped "/" or ",". An "@" that starts a path segment is an npm scope.
    url = re.split("[ \t\n]", rest, maxsplit=1)[0]
    at = url.replace("/@", "//").rfind("@")
    rest = rest[at + 1 :]
    url = re.split("[ \t\n,|]", rest, maxsplit=1)[0]
    return url.partition("?")[0] + rest[len(url) :]
