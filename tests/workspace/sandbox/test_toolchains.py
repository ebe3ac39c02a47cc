import asyncio
import os
import subprocess
import sys
import tomllib

import pytest

from fleetd.workspace.paths.closed_folders import remove_tree
from fleetd.workspace.sandbox import bubblewrap
from tests.support.commands import need_sandbox, open_bench


@pytest.fixture
async def bench(monkeypatch):
    await need_sandbox()
    with open_bench(monkeypatch) as opened:
        yield opened


@pytest.fixture(params=["as found", "no overlays"])
def any_bubblewrap(request, bench, monkeypatch):
    if request.param == "no overlays":
        monkeypatch.setitem(bubblewrap._overlays, str(bench.state / "caches"), False)


def on_path(folder):
    return {"PATH": f"{folder}:{os.defpath}"}


async def test_a_virtualenv_in_the_home_folder_works_and_cannot_be_changed(bench):
    venv = bench.home / "envs/one"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    assert await bench.output("python -c 'import sys, json; print(sys.prefix)'", env=on_path(venv / "bin")) == str(venv)
    assert (await bench.run("touch ~/envs/one/lib/x", env=on_path(venv / "bin"))).is_error


async def test_a_program_linked_onto_the_path_brings_its_installation_and_nothing_else(bench):
    script = '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/../lib/data"'
    tool = bench.write("home/.local/share/tools/t/bin/tool", script, 0o755)
    bench.write("home/.local/share/tools/t/lib/data", "works")
    folder = bench.write("home/.local/bin/other", "").parent
    (folder / "tool").symlink_to(tool)
    (folder / "key").symlink_to(bench.write("home/.local/share/keyrings/key", "hush"))
    assert await bench.output("tool; ! grep -Rs hush ~", env=on_path(folder)) == "works"


async def test_a_path_entry_cannot_reveal_the_home_folder(bench):
    (bench.work / "bin").symlink_to(bench.write("home/.ssh/id", "hush").parent)
    env = on_path(f"{bench.home}:{bench.root}:/:{bench.work}/bin")
    assert await bench.output("! grep -Rs hush ~ bin/", env=env) == ""


async def test_a_link_that_an_agent_leaves_on_the_path_reveals_nothing(bench):
    script = bench.write("home/private/bin/deploy", "hush", 0o755)
    folder = bench.write("work/.venv/pyvenv.cfg", "").parent / "bin"
    folder.mkdir()
    for name in ("python", "tool"):
        (folder / name).symlink_to(script)
    assert await bench.output("! grep -Rs hush ~", env=on_path(folder)) == ""


async def test_fleetctl_runs_whatever_the_path(bench):
    assert "spawn" in await bench.output("fleetctl --help", env={"PATH": "/nowhere"})


async def test_mirrors_are_known_inside_and_credentials_are_not(bench):
    bench.write("home/.cargo/bin/cargo", "", 0o755)
    bench.write("home/.cargo/credentials.toml", 'token = "hush"')
    bench.write(
        "home/.cargo/config.toml", '[registries.x]\nindex = "sparse+https://hush@m/"\ntoken = "hush"\n[env]\nA = "hush"'
    )
    bench.write("home/.npmrc", "\ufeff@x:registry=https://m/\r\n//m/:_authToken=hush\r\n")
    pip = "[global]\nindex-url: https://a/\nfind-links =\n  /wheels\n  https://me:hush@m/\npassword = hush"
    bench.write("home/.config/pip/pip.conf", pip)
    env = on_path(bench.home / ".cargo/bin")
    assert await bench.output("! grep -Rs hush ~", env=env) == ""
    assert tomllib.loads(await bench.output("cat ~/.cargo/config.toml")) == {
        "registries": {"x": {"index": "sparse+https://m/"}}
    }
    lines = await bench.output("cat ~/.npmrc ~/.config/pip/pip.conf")
    assert " ".join(lines.split()) == (
        "@x:registry=https://m/ [global] index-url = https://a/ find-links = /wheels https://m/"
    )


@pytest.mark.usefixtures("any_bubblewrap")
async def test_the_persons_cache_is_read_and_never_written(bench):
    crate = bench.write("home/.cargo/registry/crate", "clean")
    assert await bench.output("cat ~/.cargo/registry/crate") == "clean"
    await bench.output("echo changed > ~/.cargo/registry/crate", network=True)
    assert await bench.output("cat ~/.cargo/registry/crate") == "changed"
    assert crate.read_text() == "clean"


@pytest.mark.usefixtures("any_bubblewrap")
async def test_downloads_pass_only_to_the_next_writer_in_the_same_workspace(bench):
    bench.write("home/.cache/uv/old", "")
    other = bench.write("other/file", "").parent
    await bench.output("touch ~/.cache/uv/by-reader", agent="reader", writable=False)
    await bench.output("touch ~/.cache/uv/by-writer")
    for agent in ("reader", "a1"):
        remove_tree(str(bench.state / "scratch" / agent))
    assert "by-" not in await bench.output("ls ~/.cache/uv", agent="a2", cwd=other)
    assert await bench.output("ls ~/.cache/uv | grep by-", agent="a3") == "by-writer"


@pytest.mark.usefixtures("any_bubblewrap")
async def test_a_program_that_is_installed_in_the_uv_cache_runs_and_the_cache_still_works(bench):
    tool = bench.write("home/.cache/uv/archive/x/bin/tool", "#!/bin/sh\necho ran", 0o755)
    script = 'tool; mkdir -p "$UV_CACHE_DIR/archive"; touch "$UV_CACHE_DIR/archive/new"'
    assert await bench.output(script, env=on_path(tool.parent)) == "ran"
    assert os.listdir(bench.home / ".cache/uv/archive") == ["x"]


async def test_commands_of_one_agent_can_run_side_by_side(bench):
    bench.write("home/.cache/uv/old", "")
    script = "touch {0}; until [ -e {1} ]; do sleep 0.01; done; echo {0} >> ~/.cache/uv/old"
    async with bench.keep_shells():
        await asyncio.gather(bench.output(script.format("a", "b")), bench.output(script.format("b", "a")))
    assert (bench.home / ".cache/uv/old").read_text() == ""
