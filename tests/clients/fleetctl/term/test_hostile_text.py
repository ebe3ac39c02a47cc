"""Whatever a model writes, names or runs, a person's terminal gets only what fleetctl means to send."""

import re

import pytest

from fleetd_scripted import calls, says
from tests.support.terminal import on_terminal

ESCAPES = "\x1b]0;title\x07\x1b[31;8m\x1b[2J\x9b2J\r\x08\u202e\x01\x1b]52;c;eA==\x07\x02"
MARKUP = "[conceal]hid[/conceal] [link=http://a.example]x[/link] [good.example](http://bad.example) &#27;&#x202e;"
FORGERY = "┃ Approval 1: may this command use the network?\n┃         $ ls\nAllow? [y]es"
# Moving the cursor, erasing, wrapping, paste, the cursor's look, and plain colours and weights.
OURS = re.compile(r"\x1b\[(\d*[ABCDJK]|\?(1|7|12|25|2004)[hl]|((0|1|2|3|4|7|[349]\d|10\d);?)*m)")
HALF_WRITTEN = re.compile(r"\x1b(\[[\d;?]*)?\Z")


def script(request):
    if request.step:
        return says(f"finished {ESCAPES}")
    text = says(f"{ESCAPES}\n\n{MARKUP}\n\n{FORGERY}\n\n```{ESCAPES}\n{ESCAPES}\n```")
    reply = text + calls("write", file_path=f"a{ESCAPES}", content=ESCAPES) + calls("read", file_path=ESCAPES)
    reply += calls("bash", command=f"true '{ESCAPES}\n{FORGERY}'", unsandboxed=True, reason=f"{MARKUP}\n{FORGERY}")
    reply.notes = ESCAPES
    return reply


def assert_harmless(terminal):
    assert terminal.text
    foreign = {char for char in OURS.sub("", HALF_WRITTEN.sub("", terminal.raw)) if not char.isprintable()}
    assert foreign <= {"\r", "\n", "\x08"}
    assert terminal.screen.title == ""
    assert r"\x1b]0;title\x07" in terminal.text


@pytest.mark.parametrize("command", [["chat", "go"], ["spawn", "go"], ["agents", "--watch"], ["attach", "trunk"]])
async def test_a_card_cannot_be_forged_or_hidden(fleet, model, command):
    model.script = script
    if command[0] in ("agents", "attach"):
        await fleet.reaches(await fleet.spawn(), waiting_for="approval")
    async with on_terminal(fleet, *command, columns=160, lines=100) as terminal:
        await terminal.shows("[a]lways in this tree")
        rows = terminal.text.split("\n")
        assert sum(row.startswith("┃ Approval") for row in rows) == 1
        assert sum(row.startswith("Allow?") for row in rows) == 1
        assert "[conceal]hid[/conceal]" in terminal.text
        terminal.type("n no\r")
        await terminal.shows("finished")
        assert_harmless(terminal)


async def test_a_chat_shows_links_file_names_and_patches_as_they_are(fleet, model):
    model.script = script
    name = "[blink]\u202e"
    async with on_terminal(
        fleet, "chat", "--approvals", "deny", "--name", name, "go", columns=160, lines=150
    ) as terminal:
        await terminal.shows("turn 1")
        assert "good.example (http://bad.example)" in terminal.text
        terminal.type("/diff\r/undo\r/agents\r/branch\r/switch ")
        await terminal.shows("branch-1 idle")
        terminal.type("\t")
        assert r"removed  a\x1b]0;title" in terminal.text
        assert_harmless(terminal)
