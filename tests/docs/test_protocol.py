import asyncio
import json

from fleetd_scripted import says
from tests.docs import manual
from tests.docs.protocol_page import PAGE, page
from tests.support.programs import need


def test_the_page_is_what_the_table_gives():
    assert PAGE.read_text(encoding="utf-8") == page(), "docs/protocol.md is stale: run `make docs`"


async def test_the_socat_example_spawns_a_tree_and_prints_its_result(fleet, model):
    need("socat", "socat")
    model.script = lambda request: says("Hello!")
    [example] = [block for block in manual.blocks("docs/protocol.md", "sh") if "socat" in block]
    shell = await asyncio.create_subprocess_exec(
        "sh", "-ec", example, env=fleet.env, cwd=fleet.work, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await shell.communicate()
    spawned, waited = (json.loads(line)["result"] for line in output.splitlines())
    assert (shell.returncode, waited["id"], waited["result"]) == (0, spawned["id"], "Hello!")
