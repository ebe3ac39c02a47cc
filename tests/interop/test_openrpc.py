"""`rpc.discover` against the OpenRPC meta-schema, as its makers publish it."""

import json
import subprocess
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from referencing import Registry
from referencing.jsonschema import DRAFT7

from fleetd_scripted import calls, says
from tests.support.programs import need

INSTALL = "Node.js, then run `npm install --prefix tests/interop`"
PRINT_SCHEMAS = """console.log(JSON.stringify([
    require("@open-rpc/meta-schema").openrpcDocument, require("@json-schema-tools/meta-schema").jsonSchema
]))"""


@pytest.fixture(scope="module")
def meta_schema():
    folder = Path(__file__).parent
    printed = subprocess.run([need("node", INSTALL), "-e", PRINT_SCHEMAS], cwd=folder, capture_output=True, text=True)
    if "MODULE_NOT_FOUND" in printed.stderr:
        pytest.skip(f"needs the OpenRPC meta-schema: install {INSTALL}")
    openrpc, json_schema = json.loads(printed.stdout)
    # OpenRPC refers to the second schema both with and without its final slash.
    addresses = (json_schema["$id"], json_schema["$id"].rstrip("/"))
    registry = Registry().with_resources((address, DRAFT7.create_resource(json_schema)) for address in addresses)
    return Draft7Validator(openrpc, registry=registry)


@pytest.mark.parametrize("fuel", [None, 1, 0], ids=["owner", "guest", "guest without fuel"])
async def test_each_view_is_a_valid_openrpc_document(fleet, meta_schema, fuel):
    guest = {} if fuel is None else await fleet.call("guest", cwd=str(fleet.work), limits={"fuel": fuel})
    document = await fleet.call("rpc.discover", socket=guest.get("socket"))
    meta_schema.validate(document)
    names = [method["name"] for method in document["methods"]]
    assert len(names) == len(set(names))
    assert ("spawn" in names, "approve" in names) == (fuel != 0, fuel is None)


async def test_the_meta_schema_looks_inside_the_schemas(fleet, meta_schema):
    document = await fleet.call("rpc.discover")
    document["components"]["schemas"]["Agent"]["type"] = "thing"
    assert not meta_schema.is_valid(document)


async def test_real_results_and_events_fit_the_document(fleet, model):
    document = await fleet.call("rpc.discover")
    results = {method["name"]: method["result"]["schema"] for method in document["methods"]}

    def validate(value, schema):
        Draft7Validator({"allOf": [schema], "components": document["components"]}).validate(value)

    model.script = lambda request: says("ok") if request.step else calls("write", file_path="a", content="b")
    async with fleet.watching() as watcher:
        id = await fleet.spawn()
        await watcher.event(type="state", state="ended")
    for event in watcher.events:
        validate(event, document["x-events"])
    for method in ("wait", "agents", "log", "limits", "diff", "agent_cancel"):
        validate(await fleet.call(method, id=id), results[method])
    for method in ("status", "usage", "approvals"):
        validate(await fleet.call(method), results[method])
