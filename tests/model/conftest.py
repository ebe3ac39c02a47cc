from tests.support.ports import closed_port  # noqa: F401
