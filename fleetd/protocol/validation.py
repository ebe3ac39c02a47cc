"""Turning loose data into a struct, with an error that a person or a model can act on.

msgspec describes what is wrong only in the text of its error, so this module reads that text. That is why
pyproject.toml caps the version of msgspec.
"""

import re
from difflib import get_close_matches
from typing import TypeVar

import msgspec
from msgspec import inspect

from fleetd.protocol.errors import Code, ErrorReason, FleetError

T = TypeVar("T")
_LONGEST = 300
_BOUNDS = {"<=": "at most", ">=": "at least", ">": "above"}


def checked(value: object, kind: type[T]) -> T:
    """A refusal names the field and what it may hold."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        path = place.removesuffix("`")
        param, problem = path.lstrip("."), _reworded(problem, _type_at(kind, path))
        data = {"reason": ErrorReason.BAD_PARAM, "param": param, "problem": problem}
        raise FleetError(Code.INVALID_PARAMS, f"{param}: {problem}" if param else problem, data) from None


def _reworded(problem: str, expected: inspect.Type | None) -> str:
    if problem.startswith("Object contains unknown field") and isinstance(expected, inspect.StructType):
        name = problem.partition("`")[2].removesuffix("`")[:_LONGEST]
        names = [field.encode_name for field in expected.fields]
        if close := get_close_matches(name, names, 1):
            return f"unknown key `{name}`: did you mean `{close[0]}`?"
        return f"unknown key `{name}`: " + (f"the keys are {', '.join(names)}" if names else "this takes none")
    if isinstance(expected, inspect.EnumType):
        return f"must be one of {', '.join(member.value for member in expected.cls)}"
    if isinstance(expected, inspect.LiteralType):
        return f"must be one of {', '.join(map(str, expected.values))}"
    if bound := re.fullmatch(r"Expected `\w+` (<=|>=|>) (\S+)", problem):
        return f"must be {_BOUNDS[bound[1]]} {float(bound[2]):,.15g}"
    if "matching regex" in problem:
        return "must not be blank" if r"\S" in problem else 'must be one line, without < > or "'
    return problem.replace("Object missing required field", "missing")[:_LONGEST]


def _type_at(kind: type, path: str) -> inspect.Type | None:
    found: inspect.Type | None = inspect.type_info(kind)
    for name in re.findall(r"\.(\w+)|\[[^\]]*\]", path):
        match found := _plain(found):
            case inspect.StructType():
                found = next((field.type for field in found.fields if field.encode_name == name), None)
            case inspect.DictType():
                found = found.value_type
            case inspect.ListType():
                found = found.item_type
    return _plain(found)


def _plain(kind: inspect.Type | None) -> inspect.Type | None:
    """The type without its annotations and its `| None`."""
    if isinstance(kind, inspect.Metadata):
        return _plain(kind.type)
    return _plain(kind.types[0]) if isinstance(kind, inspect.UnionType) else kind
