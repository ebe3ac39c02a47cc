"""Programs that some tests need and a fresh machine may lack."""

import shutil

import pytest


def need(program, install):
    """The program's path. Without it the test skips, and says what to install."""
    found = shutil.which(program)
    if found is None:
        pytest.skip(f"needs {program}: install {install}")
    return found
