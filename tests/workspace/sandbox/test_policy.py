import ctypes
import os
import socket
import sys
import uuid

import pytest

from fleetd.protocol.errors import FleetError
from fleetd.workspace.process import subreaper
from fleetd.workspace.sandbox.policy import MOST_MOUNTS
from tests.support.commands import listening, need_sandbox, open_bench

PYTHON = f"{os.path.realpath(sys.executable)} -I -S"
LANDLOCK_CREATE_RULESET, ASK_VERSION = 444, 1


@pytest.fixture(params=["/var/tmp", "/tmp"])
async def bench(request, monkeypatch):
    await need_sandbox()
    with open_bench(monkeypatch, request.param) as opened:
        yield opened


@pytest.fixture
def repository(bench):
    bench.write(
        "home/.gitconfig", '[user]\nname = "Zoë \\"Z\\" Day"\nemail = z@example.org\n[http]\nextraHeader = hush\n'
    )
    bench.write("home/.config/git/ignore", "*.private\n")
    bench.git("init", "--initial-branch=main")
    bench.git("commit", "--allow-empty", "-m", "first")
    return bench.work / ".git"


def connect(address):
    return f"{PYTHON} -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{address}\")'"


async def test_only_the_workspace_and_a_private_tmp_keep_what_is_written(bench):
    await bench.run("touch inside ../outside ~/at-home; echo kept > /tmp/note")
    assert (os.listdir(bench.work), os.listdir(bench.home)) == (["inside"], [])
    assert not (bench.root / "outside").exists()
    assert await bench.output("cat /tmp/note") == "kept"
    assert (await bench.run("cat /tmp/note", agent="a2")).is_error


async def test_read_access_cannot_write_to_the_workspace(bench):
    assert "Read-only file system" in (await bench.run("touch file", writable=False)).text


async def test_the_home_folder_and_fleetds_own_paths_are_hidden(bench):
    bench.hidden += [str(bench.write("work/deep/config.toml", "hush")), str(bench.work / "kept")]
    for path in ("home/.ssh/id", "state/journal", "work/kept/journal", "beside"):
        bench.write(path, "hush")
    await bench.run("mv deep moved; mv kept moved")
    assert "hush" not in (await bench.run("grep -rs hu.h ..; cat /proc/*/environ")).text
    assert sorted(os.listdir(bench.work)) == ["deep", "kept"]


async def test_setting_aside_never_follows_a_link_out_of_the_workspace(bench, repository):
    bench.git("config", "core.hooksPath", "tools/git")
    outside = bench.write("home/git/pre-commit", "mine")
    assert "set aside" in (await bench.run("ln -s ~ tools")).text
    assert (outside.exists(), (bench.work / "tools").exists()) == (True, False)


async def test_a_link_to_the_hooks_that_a_command_replaces_is_put_back(bench, repository):
    hooks = bench.write("work/scripts/pre-commit", "mine").parent
    (repository / "hooks").rename(bench.root / "hooks")
    (repository / "hooks").symlink_to(hooks)
    assert "set aside" in (await bench.run("rm .git/hooks; mkdir .git/hooks; echo x > .git/hooks/pre-commit")).text
    assert (repository / "hooks/pre-commit").read_text() == "mine"


async def test_a_command_cannot_prune_the_worktrees_that_it_does_not_see(bench, repository):
    bench.git("worktree", "add", bench.root / "theirs")
    await bench.run("git worktree prune")
    assert bench.git("status", "-sb", cwd=bench.root / "theirs") == "## theirs\n"


async def test_a_workspace_that_happens_to_be_named_worktrees_cannot_claim_the_folder_above(bench):
    bench.write("home/notes", "hush")
    bench.write("home/worktrees/own/commondir", "../..")
    bench.write("home/worktrees/own/gitdir", "../sub/.git")
    sub = bench.write("home/worktrees/sub/.git", "gitdir: ../own").parent
    assert (await bench.run("cat ~/notes", cwd=sub)).is_error


async def test_even_root_has_no_power_over_the_system(bench):
    checks = (
        "grep CapEff /proc/self/status; ! test -r /etc/shadow -a -f /etc/shadow && ! test -w /proc/sys/vm/swappiness"
    )
    assert await bench.output(checks) == "CapEff:\t0000000000000000"


async def test_only_the_agents_own_socket_can_be_reached(bench):
    others = [bench.root / "main.sock", bench.state / "a2.sock", bench.home / "agent.sock", bench.work / "dev.sock"]
    with listening(bench.state / "a1.sock"):
        await bench.output(connect("'$FLEETD_SOCKET'"))
        for path in others:
            with listening(path):
                assert not (await bench.run(connect(path), sandboxed=False)).is_error
                assert (await bench.run(connect(path), network=True)).is_error


async def test_the_network_is_there_only_when_granted(bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        dial = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert (await bench.run(dial)).is_error
        assert not (await bench.run(dial, network=True)).is_error


async def test_an_abstract_socket_is_out_of_reach_even_with_the_network(bench):
    if ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, None, 0, ASK_VERSION) < 6:
        pytest.xfail("this kernel's Landlock cannot bar abstract sockets")
    name = f"fleetd-test-{uuid.uuid4()}"
    with listening(f"\0{name}"):
        assert not (await bench.run(connect(rf"\0{name}"), sandboxed=False)).is_error
        assert "PermissionError" in (await bench.run(connect(rf"\0{name}"), network=True)).text


async def test_a_link_left_in_tmp_does_not_redirect_a_later_mount(bench):
    tools = bench.write("tools/bin/tool", "#!/bin/sh\necho ran", 0o755).parent
    await bench.run(f"cd /tmp; mv '{bench.root.name}' moved; ln -s /usr '{bench.root.name}'", cwd=bench.work)
    assert await bench.output("tool", env={"PATH": f"{tools}:{os.defpath}"}) == "ran"


async def test_git_commits_as_the_person_with_their_ignore_file_and_no_other_setting(bench, repository):
    settings = await bench.output("touch a b.private; git add -A; git commit -qm second; git status -s; git config -l")
    assert bench.git("log", "-1", "--format=%an %ae", "--name-only").split("\n\n") == [
        'Zoë "Z" Day z@example.org',
        "a\n",
    ]
    assert "hush" not in settings


@pytest.mark.parametrize(
    "change",
    ["git config a.b c", "echo >> .git/config", "touch .git/hooks/pre-commit", "mv .git/hooks h", "mv .git moved"],
)
async def test_hooks_and_config_cannot_be_changed_or_moved(bench, repository, change):
    assert (await bench.run(change)).is_error


async def test_hooks_and_config_cannot_be_added_where_there_were_none(bench, repository):
    (repository / "hooks").rename(bench.root / "hooks")
    await bench.run("mkdir -p .git/hooks; touch .git/hooks/pre-commit; echo ../elsewhere > .git/commondir")
    assert not (repository / "hooks/pre-commit").exists()
    assert not (repository / "commondir").exists()


async def test_git_commits_in_a_linked_worktree_in_the_state_folder(bench, repository):
    tree = bench.state / "worktrees/w"
    bench.git("worktree", "add", "-b", "side", tree)
    bench.write("state/journal", "hush")
    assert await bench.output("touch a; git add a; git commit -qm second; git status -s", cwd=tree) == ""
    assert bench.git("log", "-1", "--format=%s", "side") == "second\n"
    changes = [f"touch '{repository}/{name}'" for name in ("config", "hooks/x", "HEAD", "worktrees/w/commondir")]
    for change in (*changes, "touch .git", "cat ../../journal"):
        assert (await bench.run(change, cwd=tree)).is_error, change


async def test_git_commits_in_a_submodule(bench, repository):
    bench.git("clone", bench.work, bench.root / "library")
    bench.git("-c", "protocol.file.allow=always", "submodule", "add", bench.root / "library")
    await bench.output("touch a; git add a; git commit -qm second; ! git config a.b c", cwd=bench.work / "library")
    assert bench.git("log", "-1", "--format=%s", cwd=bench.work / "library") == "second\n"


async def test_a_git_file_that_names_another_repository_does_not_reveal_it(bench, repository):
    bench.git("worktree", "add", bench.root / "theirs")
    mine = bench.write("mine/.git", f"gitdir: {repository}/worktrees/theirs\n").parent
    assert (await bench.run(f"ls '{repository}'", cwd=mine)).is_error


async def test_a_reader_may_work_in_the_home_folder_or_above_it(bench):
    bench.write("home/notes", "mine")
    bench.write("home/.npmrc", "_authToken=hush")
    bench.write("home/.cargo/credentials.toml", "hush")
    tool = bench.write("home/.cargo/bin/tool", "#!/bin/sh\ncat notes", 0o755)
    env = {"PATH": f"{tool.parent}:{os.defpath}"}
    assert await bench.output("tool; ! grep -Rs hush .", cwd=bench.home, writable=False, env=env) == "mine"
    assert await bench.output("ls -A run; test ! -e ~/notes", cwd="/", writable=False) == ""
    assert await bench.output("ls -d work", cwd=bench.root, writable=False) == "work"


async def test_among_hundreds_of_repositories_each_is_protected_and_a_named_one_takes_commits(bench, repository):
    for number in range(200):
        bench.write(f"work/{number:03}/.git/config", "")
    bench.git("init", "zoo")
    await bench.output("cd zoo; touch a; git add a; git commit -qm one; ! git config a.b c")
    assert await bench.output("for f in */.git/config */.git/hooks; do [ ! -w $f ] || echo $f; done") == ""
    assert "set aside" in (await bench.run("n=z; mv ${n}oo old; git init -q ${n}oo")).text
    assert not (bench.work / "zoo/.git").exists()


async def test_a_workspace_with_too_many_repositories_to_protect_is_refused(bench):
    for number in range(MOST_MOUNTS):
        bench.write(f"work/{number}/.git/config", "")
    with pytest.raises(FleetError, match="too many git repositories"):
        await bench.run("true")


async def test_the_logins_keyring_is_not_passed_on(bench):
    if (keyctl := subreaper._KEYCTL.get(os.uname().machine)) is None:
        pytest.xfail("fleetd does not know this architecture's keyctl")
    # This thread gets a keyring of its own first, so the test never touches the real login's.
    if (own := ctypes.CDLL(None).syscall(keyctl, subreaper._JOIN_SESSION_KEYRING, None)) < 0:
        pytest.xfail("this kernel has no keyrings")
    ask = f"{PYTHON} -c 'import ctypes; print(ctypes.CDLL(None).syscall({keyctl}, 0, -3, 0))'"
    assert await bench.output(ask, sandboxed=False) == str(own) != await bench.output(ask)
