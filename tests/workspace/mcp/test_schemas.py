from jsonschema import Draft202012Validator

from fleetd.workspace.mcp.schemas import flattened


def branch(kind, **properties):
    return {"properties": {"kind": {"const": kind}, **properties}, "required": ["kind", *list(properties)[:1]]}


def test_alternatives_keep_every_parameter_and_say_which_go_together():
    by_id = branch("id", id={"type": "integer"})
    by_name = branch("name", name={"type": "string"}, after={"$ref": "#/oneOf/0/properties/id"})
    schema, note = flattened({"oneOf": [by_id, {"$ref": "#/$defs/named"}], "$defs": {"named": by_name}})
    assert (list(schema["properties"]), schema["required"]) == (["kind", "id", "name", "after"], ["kind"])
    assert note.endswith('(kind="id", id); (kind="name", name, optional after).')
    values = [{"kind": "id", "id": 1}, {"kind": "name", "after": 2}, {"kind": "other"}, {"kind": "name", "after": "2"}]
    assert list(map(Draft202012Validator(schema).is_valid, values)) == [True, True, False, False]


def test_all_of_requires_what_any_part_does():
    parts = [{"properties": {"a": {"minimum": 1}}, "required": ["a"]}, {"anyOf": [{"required": [n]} for n in "bc"]}]
    schema, note = flattened({"properties": {"a": {"type": "integer"}, "b": {}, "c": {}}, "allOf": parts})
    assert (schema["required"], note.endswith("(b); (c).")) == (["a"], True)
    assert schema["properties"]["a"] == {"allOf": [{"type": "integer"}, {"minimum": 1}]}


def test_a_schema_that_is_circular_or_malformed_still_gives_an_object():
    loop = {"allOf": [{"$ref": "#/$defs/loop"}, True], "properties": {"a": {}}, "required": 5, "anyOf": "x"}
    assert flattened({"$ref": "#/$defs/loop", "$defs": {"loop": loop}})[0]["properties"] == {"a": {}}
