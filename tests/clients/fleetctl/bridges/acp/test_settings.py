import pytest
from acp import RequestError

from tests.support.editor import acpx, editing
from tests.support.waiting import eventually

SONNET, OPUS = "claude-sonnet-5-6", "claude-opus-5-6"


def values(answer):
    return {option.id: option.current_value for option in answer.config_options}


def updated(editor):
    """The values in the latest update of the options."""
    updates = editor.of("config_option_update")
    return {option["id"]: option["currentValue"] for option in updates[-1]["configOptions"]} if updates else {}


def choose(editor, option, value):
    return editor.agent.set_config_option(session_id=editor.session, config_id=option, value=value)


async def test_what_is_chosen_before_the_first_prompt_holds_for_it_and_for_a_later_editor(fleet, model):
    chosen = {"mode": "read", "model": OPUS, "effort": "high"}
    async with editing(fleet) as editor:
        await editor.new()
        assert values(editor.opened) == {"mode": "write", "model": SONNET, "effort": "default"}
        assert [option.category for option in editor.opened.config_options] == ["mode", "model", "thought_level"]
        assert [mode.id for mode in editor.opened.modes.available_modes] == ["write", "read", "plan"]
        assert (
            "$4 in, $20 out" in {each.value: each.description for each in editor.opened.config_options[1].options}[OPUS]
        )
        await choose(editor, "effort", "default")
        await editor.agent.set_session_mode(session_id=editor.session, mode_id="read")
        await choose(editor, "model", OPUS)
        assert values(await choose(editor, "effort", "high")) == chosen
        await editor.prompt("Hello")
    [request] = model.requests
    assert (request.body["model"], request.body["output_config"]["effort"]) == (OPUS, "high")
    assert "write" not in request.tools
    async with editing(fleet) as later:
        resumed = await later.agent.resume_session(session_id=editor.session, cwd=later.cwd)
        later.session = editor.session
        await later.prompt("Again")
        assert (values(resumed), resumed.modes.current_mode_id, len(later.messages())) == (chosen, "read", 1)
        await later.load(editor.session)
        assert (values(later.opened), later.opened.modes.current_mode_id) == (chosen, "read")


async def test_the_selectors_follow_commands_branches_and_changes_from_elsewhere(fleet):
    async with editing(fleet) as editor:
        for command, option, value in (("/read", "mode", "read"), ("/effort low", "effort", "low")):
            await editor.prompt(command)
            assert updated(editor)[option] == value
        assert "default" in [
            each["value"] for each in editor.of("config_option_update")[-1]["configOptions"][2]["options"]
        ]
        assert values(await choose(editor, "effort", "default"))["effort"] == "default"
        await editor.prompt("/branch")
        await editor.prompt("/model opus")
        assert updated(editor)["model"] == OPUS
        await editor.prompt(f"/switch {editor.session}")
        assert updated(editor)["model"] == SONNET
        await fleet.call("configure", id=editor.session, plan=True)
        await eventually(lambda: updated(editor)["mode"] == "plan")
    assert [update["currentModeId"] for update in editor.of("current_mode_update")] == ["read", "plan"]


async def test_a_choice_that_cannot_be_made_is_refused_and_changes_nothing(fleet):
    async with editing(fleet, "--approvals", "deny", "--effort", "low") as editor:
        await editor.new()
        assert [mode.id for mode in editor.opened.modes.available_modes] == ["write", "read"]
        for option, value, cause in (
            ("colour", "red", "mode, model, effort"),
            ("mode", "wild", "write, read, plan"),
            ("mode", "plan", "nobody could approve"),
            ("model", True, "takes a name"),
            ("model", "unheard-of", "price"),
            ("effort", "wild", "default, low"),
        ):
            with pytest.raises(RequestError, match=cause):
                await choose(editor, option, value)
    assert updated(editor) == {}


async def test_acpx_changes_the_model_of_a_saved_session(fleet, model):
    await acpx(fleet, "sessions", "new")
    await acpx(fleet, "set", "model", OPUS)
    chats = (await fleet.call("agents", ended=True, trunks=True))["agents"]
    assert [chat["model"] for chat in chats] == [OPUS]
