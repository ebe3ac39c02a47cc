"""A tool's input schema as one object, because the API refuses `oneOf`, `anyOf` and `allOf` at the top of a schema."""

from typing import Any
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]
_JOINERS = ("allOf", "anyOf", "oneOf")
_MOST_PARTS = 500
_MOST_NOTE_CHARS = 2_000


def flattened(schema: Schema) -> tuple[Schema, str]:
    """A schema with the parameters of every branch, and a note on which go together. The server checks the rest."""
    if not any(key in schema for key in (*_JOINERS, "$ref")):
        return schema | {"type": "object"}, ""
    merging = _Merging(schema)
    properties, required = merging.parameters(schema, ())
    top = {key: value for key, value in schema.items() if key not in (*_JOINERS, "$ref")}
    flat = top | {"type": "object", "properties": properties, "required": required}
    return _with_moved_targets(flat, schema), "\n".join(dict.fromkeys(merging.notes))[:_MOST_NOTE_CHARS]


class _Merging:
    def __init__(self, root: Schema) -> None:
        self._root, self._parts = root, 0
        self.notes: list[str] = []

    def parameters(self, part: object, followed: tuple[str, ...]) -> tuple[Schema, list[str]]:
        """The properties that a part of the schema allows, and the names that it always requires."""
        self._parts += 1
        if not isinstance(part, dict) or self._parts > _MOST_PARTS:
            return {}, []
        own = part.get("properties")
        required = [name for name in _list(part.get("required")) if isinstance(name, str)]
        together = [(own if isinstance(own, dict) else {}, required)]
        if isinstance(reference := part.get("$ref"), str) and reference not in followed:
            together.append(self.parameters(_target(self._root, reference), (*followed, reference)))
        together += (self.parameters(branch, followed) for branch in _list(part.get("allOf")))
        for key in ("anyOf", "oneOf"):
            if branches := [self.parameters(branch, followed) for branch in _list(part.get(key))]:
                always = [name for name in branches[0][1] if all(name in names for _, names in branches)]
                together.append((_joined([properties for properties, _ in branches], "anyOf", always), always))
                self.notes.append(f"Give one of these sets of parameters: {'; '.join(map(_described, branches))}.")
        names = [name for _, names in together for name in names]
        return _joined([properties for properties, _ in together], "allOf", []), list(dict.fromkeys(names))


def _joined(tables: list[Schema], joiner: str, required: list[str]) -> Schema:
    forms: dict[str, list[Any]] = {name: [] for name in required}
    for table in tables:
        for name, form in table.items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    return {name: found[0] if len(found) == 1 else {joiner: found} for name, found in forms.items() if found}


def _described(branch: tuple[Schema, list[str]]) -> str:
    properties, required = branch

    def word(name: str) -> str:
        form = properties.get(name)
        values = ([form["const"]] if "const" in form else _list(form.get("enum"))) if isinstance(form, dict) else []
        fixed = f"={msgspec.json.encode(values[0]).decode()}" if len(values) == 1 else ""
        return f"{name}{fixed}" if name in required else f"optional {name}{fixed}"

    return f"({', '.join(map(word, dict.fromkeys([*required, *properties])))})"


def _with_moved_targets(flat: Schema, original: Schema) -> Schema:
    """A reference into a branch that is gone gets a copy of its target under `$defs`."""
    names: dict[str, str] = {}
    moved: Schema = {}

    def rewritten(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(rewritten, value))
        if not isinstance(value, dict):
            return value
        copy = {key: rewritten(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith(tuple(f"#/{j}/" for j in _JOINERS)):
            if reference not in names:
                name = names[reference] = f"moved{len(names)}"
                moved[name] = rewritten(_target(original, reference) or {})
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    result: Schema = rewritten(flat)
    definitions = result.get("$defs")
    return result | {"$defs": (definitions if isinstance(definitions, dict) else {}) | moved} if moved else result


def _target(root: Schema, reference: str) -> object:
    value: object = root if reference.startswith("#/") else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
    return value


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
