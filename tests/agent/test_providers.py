import pytest

from fleetd_scripted import Reply, ScriptedModel, calls, says
from tests.agent.test_key import holders
from tests.support.daemon import KEY, eventually

OWN = "the-providers-own-key"
FREE = "input = 0\noutput = 0\n"


@pytest.fixture
async def local():
    server = ScriptedModel()
    server.needs_key = False
    async with server.serving():
        yield server


def config(local, lines="", top='model = "small"'):
    return f'{top}\n[providers.local]\nbase_url = "{local.url}"\n{lines}\n[models."small"]\nprovider = "local"\n{FREE}'


async def test_one_tree_mixes_providers_and_each_gets_only_its_own_key_and_headers(unstarted, model, local):
    daemon, top = unstarted, 'worker_model = "small"\nworkspace_id = "wrkspc_1"\nnotify_command = "env > e; mv e env"'
    daemon.env |= {"LOCAL_KEY": OWN, "ANTHROPIC_CUSTOM_HEADERS": "x-mine: for-anthropic"}
    daemon.config.write_text(config(local, 'api_key_env = "LOCAL_KEY"\nheaders = { x-team = "blue" }', top))
    model.script = lambda request: says("ok") if request.step else calls("amnemon", prompt="help")
    local.script = lambda request: says("ok") if request.attempt else Reply(status=500, text=f"I saw {OWN}")
    await daemon.start()
    assert (await daemon.run(f"use {OWN}", env={"INNOCENT": OWN}))["outcome"] == "done"
    marks = (KEY, "wrkspc_1", "for-anthropic", OWN, "blue")
    assert {tuple(mark for mark in marks if mark in head) for head in model.headers} == {marks[:3]}
    assert {tuple(mark for mark in marks if mark in head) for head in local.headers} == {marks[3:]}
    await eventually((daemon.root / "env").exists)
    assert ("I saw [API key]" in daemon.log, holders(daemon.root, OWN)) == (True, [])


async def test_a_tree_on_a_keyless_provider_needs_no_anthropic_key(fleet, model, local):
    del fleet.env["ANTHROPIC_API_KEY"]
    fleet.config.write_text(config(local))
    await fleet.restart()
    assert ((await fleet.run())["outcome"], model.headers) == ("done", [])
    assert not [head for head in local.headers if "authorization" in head.lower()]
    assert "FAIL  key" not in (await fleet.fleetctl("doctor"))[1]
    mixed = await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work), worker_model="claude-haiku-5-5")
    assert "fleetctl login" in mixed.message


async def test_a_key_may_be_a_systemd_credential_or_a_header(fleet, local):
    (fleet.home / "api-key.local").write_text(f"{OWN}\r\n")
    fleet.env["CREDENTIALS_DIRECTORY"] = str(fleet.home)
    await fleet.restart()
    fleet.config.write_text(config(local))
    await fleet.run()
    fleet.config.write_text(config(local, 'headers = { authorization = "Bearer in-a-header-0123" }'))
    (fleet.home / "api-key.local").unlink()
    await fleet.restart()
    await fleet.run("it is in-a-header-0123")
    assert [(r.key, r.prompt) for r in local.requests] == [(OWN, "go"), ("in-a-header-0123", "it is [API key]")]


@pytest.mark.parametrize(("variable", "remedy"), [("UNSET", "set UNSET"), ("ANTHROPIC_API_KEY", "send_anthropic_key")])
async def test_a_provider_whose_key_is_missing_or_is_anthropics_is_refused(fleet, local, variable, remedy):
    fleet.config.write_text(config(local, f'api_key_env = "{variable}"'))
    assert remedy in (await fleet.refusal("spawn", prompt="go", cwd=str(fleet.work))).message


async def test_a_stored_key_does_not_follow_its_provider_to_another_address(fleet, model, local):
    fleet.config.write_text(config(local))
    assert (await fleet.fleetctl("login", "--provider", "local", stdin=OWN.encode()))[0] == 0
    await fleet.run()
    moved = ScriptedModel(lambda request: Reply(status=401))
    moved.needs_key = False
    async with moved.serving():
        fleet.config.write_text(config(moved))
        error = (await fleet.run())["error"]
    assert (local.requests[0].key, moved.requests[0].key, f"is for {local.url}" in error) == (OWN, "", True)


async def test_no_half_saved_config_moves_a_conversation_or_drops_its_key(fleet, model, local):
    fleet.env["LOCAL_KEY"] = OWN
    await fleet.restart()
    models = '[models."small"]\ncontext_window = 90000\nprovider = "local"\n'
    provider = f'[providers.local]\nbase_url = "{local.url}"\napi_key_env = "LOCAL_KEY"\n'
    wholes = [f'model = "small"\n{tables}' for tables in (provider + models, models + provider)]
    parts = ["".join(whole.splitlines(True)[:lines]) for whole in wholes for lines in range(1, 7)]

    def script(request):
        if request.step == len(parts):
            return says("ok")
        fleet.config.write_text(parts[request.step])
        return calls("glob", pattern=f"*{request.step}")

    local.script = script
    fleet.config.write_text(wholes[0])
    assert ((await fleet.run())["outcome"], model.headers) == ("done", [])
    assert {request.key for request in local.requests} == {OWN}


async def test_a_missing_workspace_header_names_the_remedy(fleet, model):
    model.needs_workspace = True
    assert 'workspace_id = "wrkspc_..."' in (await fleet.run())["error"]
    fleet.config.write_text('workspace_id = "wrkspc_1"')
    assert (await fleet.run())["outcome"] == "done"


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("", "needs a `base_url`"),
        ('kind = "bedrock"', "needs a `region`"),
        ('base_url = "localhost"', "must be an address"),
        (f'api_key = "{OWN}"', "login --provider a"),
        (f'base_url = "http://a"\napi_key_env = "{OWN}"', "name of an environment variable"),
        (f'base_url = "http://a"\nheaders = {{ a = "{OWN}\\n" }}', "plain ASCII"),
        ('base_url = "http://a"\nmodel = "b"', "belongs at the top"),
        ('base_url = "http://a"\n[models.b]\nprovider = "c"', "no [providers.c]"),
    ],
)
async def test_a_mistake_in_a_provider_is_named_without_its_key(fleet, table, said):
    fleet.config.write_text(f"[providers.a]\n{table}")
    problem = (await fleet.call("status"))["config_problem"]
    assert (said in problem, OWN in problem) == (True, False)
