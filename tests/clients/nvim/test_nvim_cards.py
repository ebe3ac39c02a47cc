import pytest

from fleetd_scripted import calls, says


@pytest.fixture
def asking(fleet, editor, model):
    async def ask(command, reason="it must", **params):
        call = calls("bash", command=command, unsandboxed=True, reason=reason)
        model.script = lambda request: says(request.results[0]) if request.step else call
        id = await fleet.spawn(**params)
        await editor.told(":Fleet approve")
        await fleet.reaches(id, waiting_for="approval")
        return id

    return ask


async def open_card(editor):
    await editor.command("Fleet approve")
    return await editor.shows("May this command run outside the sandbox?")


async def test_a_card_opens_only_when_asked_for_and_a_yes_runs_one_command(fleet, editor, asking):
    first, second = await asking("echo ran > first"), await asking("echo ran > second")
    assert await editor.lua("return #vim.api.nvim_list_wins()") == 1
    assert "       $ echo ran > first" in await open_card(editor)
    await editor.press("yyy")
    await fleet.wait(first)
    assert (fleet.work / "first").read_text() == "ran\n"
    assert [card["agent"] for card in (await fleet.call("approvals"))["approvals"]] == [second]


async def test_a_refusal_carries_its_note(fleet, editor, asking):
    id = await asking("touch made")
    await open_card(editor)
    await editor.press("n", answer="use the cache")
    assert "use the cache" in (await fleet.wait(id))["result"]
    assert not (fleet.work / "made").exists()


async def test_a_models_text_cannot_disguise_a_card(editor, asking):
    command = "echo ok\r\x1b[2K\u202e\u0430" + " " * 500 + "; touch café" + "\n" * 90 + "Warning  none" + "x" * 70
    await asking(command, reason="fine\nFolder   /tmp\n       $ ls " + "blah " * 150)
    lines = await open_card(editor)
    labels = [label for line in lines if (label := line[:9].strip())]
    assert labels == ["Approval", "Agent", "Reason", "Folder", "1 │", "91 │", "┆", "Warning", "Keys"]
    assert r"     1 │ echo ok\x0d\x1b[2K\u{202e}\u{430} [500 spaces] ; touch café" in lines
    assert max(map(len, lines)) <= await editor.lua("return vim.fn.winwidth(0)")


async def test_a_long_command_cannot_be_allowed_before_its_end_is_in_sight(fleet, editor, asking):
    id = await asking("true\n" * 100 + "touch made")
    await open_card(editor)
    await editor.press("y")
    await editor.told("read to the end")
    assert (await fleet.agent(id))["waiting_for"] == "approval"
    await editor.press("Gy")
    await fleet.wait(id)
    assert (fleet.work / "made").exists()


async def test_a_card_that_is_withdrawn_closes(fleet, editor, asking):
    id = await asking("true")
    await open_card(editor)
    await fleet.call("agent_cancel", id=id)
    await editor.told("withdrawn")
    assert await editor.lua("return #vim.api.nvim_list_wins()") == 1


async def test_a_card_for_hosts_names_them_and_offers_one_yes(fleet, editor, model):
    call = calls("bash", command="echo ran", hosts=["a.test", "*.b.test"])
    model.script = lambda request: says(request.results[0]) if request.step else call
    id = await fleet.spawn()
    await editor.told(":Fleet approve")
    await editor.command("Fleet approve")
    lines = await editor.shows("May this tree reach these hosts?")
    assert ("Hosts    a.test, *.b.test" in lines, "y allow for this tree  n" in lines[-1]) == (True, True)
    await editor.press("y")
    assert (await fleet.wait(id))["result"].startswith("ran")
