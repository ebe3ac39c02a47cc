"""Which files decide whether a project's check passes, apart from the code that it checks."""

import os
import re
from collections.abc import Collection, Iterable

_TESTS = (
    r"(?:tests?|__tests__|spec|specs|e2e|testdata|__snapshots__|__mocks__)/.*",
    r"test_[^/]*|[^/]*[._-](?:test|tests|spec)\.\w+|[^/]*(?-i:Tests?)\.(?:java|kt|cs|php|swift)|[^/]*\.snap|tests?\.\w+",
)
_CONFIGURATION = (
    r"(?:gnu)?makefile|[^/]*\.mk|justfile|taskfile\.ya?ml|cmakelists\.txt|meson\.build|build\.bazel|rakefile",
    r"conftest\.py|sitecustomize\.py|noxfile\.py|setup\.(?:py|cfg)|pyproject\.toml|\.coveragerc|\.flake8",
    r"\.?(?:pytest|tox|mypy|ruff)\.(?:ini|toml)|\.pre-commit-config\.yaml|\.golangci\.\w+|\.rspec|phpunit\.xml.*",
    r"package\.json|tsconfig.*\.json|(?:jest|vitest|vite|playwright|cypress|eslint|babel)\.config\.\w+|\.(?:eslint|mocha)rc.*",
    r"cargo\.toml|go\.mod|pom\.xml|(?:build|settings)\.gradle(?:\.kts)?|\.gitlab-ci\.yml|\.(?:github/workflows|ci)/.*",
)
_CONFIGURES = re.compile(rf"(?:.*/)?(?:{'|'.join(_CONFIGURATION)})", re.IGNORECASE | re.DOTALL)
_PATTERN = re.compile(rf"(?:.*/)?(?:{'|'.join((*_TESTS, *_CONFIGURATION))})", re.IGNORECASE | re.DOTALL)


def check_files(paths: Iterable[str], command: str = "", new: Collection[str] = ()) -> list[str]:
    """Those that look like tests or the configuration of a build, and those that the check's `command` names.

    A name counts with no suffix too, because a new `pytest.py` is what `python -m pytest` would run. A test
    among the `new` paths is left out, because most tasks add one.
    """
    words = {word.removeprefix("./") for word in re.findall(r"[\w./-]+", command)}
    return [
        path
        for path in paths
        if (_CONFIGURES if path in new else _PATTERN).fullmatch(path) or words & {path, os.path.splitext(path)[0]}
    ]
