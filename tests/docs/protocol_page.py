"""Writes docs/protocol.md from protocol.md.in and the table of operations. Run it with `make docs`."""

import json
import textwrap
from pathlib import Path
from string import Template

from fleetd.fleet.gates import Gate
from fleetd.ops.operation import Via
from fleetd.ops.table import OPERATIONS, openrpc
from fleetd.protocol import sizes
from fleetd.protocol.errors import Code

PAGE = Path(__file__).parents[2] / "docs" / "protocol.md"
CALLERS = {Gate.ALWAYS: "everyone", Gate.OWNER: "the owner", Gate.GUEST: "a guest", Gate.SPAWNS: "an agent with fuel"}
ERRORS = {
    Code.PARSE_ERROR: "The line is not one JSON value in UTF-8.",
    Code.INVALID_REQUEST: "The value is not a JSON-RPC 2.0 request.",
    Code.NO_SUCH_METHOD: "The method is not in this caller's view.",
    Code.INVALID_PARAMS: "A param is wrong, missing or unknown. The message names it.",
    Code.INTERNAL: "A bug in fleetd. Its log has the details.",
    Code.NO_SUCH_AGENT: "No agent or card that this caller can see has that id, or several have.",
    Code.LIMIT: "A limit of the tree, or of an input's size, was reached.",
    Code.WRONG_STATE: "The call does not apply now, or the daemon lacks something, such as a key.",
    Code.JOURNAL: "The journal cannot be written, as on a full disk.",
}


def table(heads, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (heads, ["---"] * len(heads), *rows))


def one_line(text):
    return " ".join(text.split())


def paragraphs(text):
    parts = (textwrap.fill(one_line(part), 120, break_on_hyphens=False) for part in text.split("\n\n"))
    return [part for part in parts if part]


def without_null(schema):
    return next(choice for choice in schema.get("anyOf", [schema]) if choice.get("type") != "null")


class Reference:
    """Types are listed as they are first mentioned, and the values of an enum are given in place."""

    def __init__(self):
        self.operations = [op for op in OPERATIONS if Via.METHOD in op.via]
        self.document = openrpc(self.operations)
        self.mentioned = ["Agent"]

    def resolved(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return self.document["components"]["schemas"].get(name, schema)

    def type_of(self, schema):
        if "anyOf" in schema:
            return self.type_of(without_null(schema)) + " or null"
        target = self.resolved(schema)
        if "enum" in target:
            return ", ".join(f"`{value}`" for value in target["enum"])
        if "$ref" in schema:
            if not target["properties"]:
                return "`{}`"
            if (name := target["title"]) not in self.mentioned:
                self.mentioned.append(name)
            return f"[{name}](#{name.lower()})"
        if inner := schema.get("items") or schema.get("additionalProperties"):
            return f"{'list' if 'items' in schema else 'map'} of {self.type_of(inner)}"
        return schema.get("type", "any")

    def param(self, param):
        schema = without_null(param["schema"])
        default = param["schema"].get("default")
        shown = "required" if param["required"] else "" if default in (None, {}) else f"`{json.dumps(default)}`"
        # What an id, a cursor or a key is stands once, above the methods.
        notes = [schema.get("title"), schema.get("description")]
        notes = [note for note in notes if note and not note.startswith(("An agent's id", "The `cursor`", "A repeat"))]
        return f"`{param['name']}`", self.type_of(schema), shown, " ".join(notes)

    def methods(self):
        parts = []
        pairs = zip(self.operations, self.document["methods"], strict=True)
        for op, method in sorted(pairs, key=lambda pair: (pair[0].name != "spawn", pair[0].name)):
            result = self.type_of(method["result"]["schema"])
            parts += [f"### `{op.name}` ({CALLERS[op.gate]})", *paragraphs(f"{op.description} Result: {result}.")]
            if method["params"]:
                parts.append(table(("Param", "Type", "Default", "Notes"), map(self.param, method["params"])))
        return "\n\n".join(parts)

    def fields(self, struct, leave_out=()):
        return [(f"`{name}`", self.type_of(of)) for name, of in struct["properties"].items() if name not in leave_out]

    def events(self):
        rows = []
        for event in map(self.resolved, self.document["x-events"]["anyOf"]):
            fields = self.fields(event, leave_out=("type", "seq", "agent", "tree"))
            listed = "<br>".join(f"{name}: {of}" for name, of in fields)
            rows.append((self.type_of(event["properties"]["type"]), listed, one_line(event["description"])))
        return table(("Type", "Fields", "Meaning"), rows)

    def types(self):
        parts = []
        for name in self.mentioned:  # it grows meanwhile
            struct, alike = self.resolved({"$ref": name}), {}
            for field, of in self.fields(struct):
                alike.setdefault(of, []).append(field)
            rows = [(", ".join(fields), of) for of, fields in alike.items()]
            parts += [f"### {name}", *paragraphs(struct.get("description", "")), table(("Fields", "Type"), rows)]
        return "\n\n".join(parts)


def page():
    reference = Reference()
    return Template(Path(__file__).with_name("protocol.md.in").read_text(encoding="utf-8")).substitute(
        {name: f"{value:,}" for name, value in vars(sizes).items() if name.isupper() and isinstance(value, int)},
        methods=reference.methods(),
        events=reference.events(),
        types=reference.types(),
        errors=table(("Code", "Meaning"), [(f"`{code.value}`", ERRORS[code]) for code in Code]),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
