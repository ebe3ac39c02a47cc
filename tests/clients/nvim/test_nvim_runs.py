from fleetd_scripted import calls, says


async def test_the_runs_of_this_folder_have_their_time_outcome_and_task_at_any_width(fleet, editor):
    (other := fleet.root / "other").mkdir()
    await fleet.run("Somewhere else", cwd=str(other))
    first = await fleet.run("Mend the \x1b parser " + "and more " * 30, until="true")
    chat = await fleet.run("Explain it", kind="chat")
    await editor.command("set columns=60 | Fleet runs")
    lines = await editor.shows("(chat) Explain it")
    assert [line.split()[0] for line in lines[2:]] == ["ID", chat["id"], "(chat)", first["id"], "Mend"]
    assert all(word in lines[5] for word in ("done", "$0.0", "passed"))
    assert (lines[6].startswith(r"  Mend the \x1b parser"), len(lines[6])) == (True, 60)
    await fleet.call("agent_cancel", id=chat["id"])
    await editor.shows(chat["id"], "cancelled")
    await editor.command("set columns=120")
    await editor.shows(first["id"], "done", "Mend the")
    await editor.press("j<CR>")
    await editor.shows(f"({first['id']}): done")


async def test_a_time_has_as_much_of_the_date_as_is_needed(fleet, editor):
    created = int((await fleet.run())["created"])
    for days, form in ((0, "today  %H:%M"), (3, "%b %d %H:%M"), (400, "%Y-%m-%d")):
        await editor.lua("local now = ...; os.time = function() return now end", created + days * 86_400)
        await editor.command("Fleet runs")
        await editor.shows(await editor.lua("return os.date(...)", form, created))


async def test_runs_are_searched_and_older_ones_are_fetched_with_a_key(fleet, editor, model):
    model.script = lambda request: says("The walrus was the cause.")
    oldest = await fleet.run("Find the fault")
    for _ in range(100):
        await fleet.spawn(None, kind="chat", access="read")
    await editor.command("Fleet runs")
    assert not any(oldest["id"] in line for line in await editor.shows("+ older"))
    await editor.press("++")
    assert sum(oldest["id"] in line for line in await editor.shows("Find the fault")) == 1
    await editor.command("Fleet runs WALRUS was")
    assert len(await editor.shows("> ", "walrus was the cause")) == 6
    await editor.command("Fleet runs narwhal")
    await editor.shows("None.")


async def test_diff_covers_every_turn_and_lists_the_files_in_place_of_a_long_patch(fleet, editor, model):
    def script(request):
        content = "a long line\n" * 20_000 if request.prompt == "big" else f"in {request.prompt}\x1b\n"
        return says("ok") if request.results else calls("write", file_path=request.prompt, content=content)

    async def turn(text):
        await fleet.call("message", id=id, text=text)
        await fleet.wait(id)

    model.script = script
    id = (await fleet.run("one", kind="chat"))["id"]
    await turn("two")
    await editor.command(f"Fleet diff {id}")
    assert {r"+in one\x1b", r"+in two\x1b"} <= set(await editor.shows("changed 2 files"))
    await turn("big")
    await editor.press("D")
    assert (await editor.shows("too long", f"fleetctl diff {id} --all"))[-3:] == ["# A big", "# A one", "# A two"]
