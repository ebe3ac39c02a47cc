"""Monorepos, tools' downloads, and repositories that are set up in less usual ways."""

import os

import pytest

from fleetd.workspace.git import runner
from fleetd.workspace.sandbox import repository, shell
from fleetd_scripted import calls
from tests.support.commands import need_sandbox
from tests.support.folders import commit, git, lay_out, picture, refused
from tests.support.playing import bash, cast, play, results

OK = "[exit status 0]"
COMMIT = bash("echo 2 > a; git add -A; git commit -qm mine; git status -s")


@pytest.fixture(autouse=True)
async def package(fleet):
    await need_sandbox()
    lay_out(fleet.home, {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"})
    commit(fleet.work, {"pkg/a": "1\n", "lib/b": "TRACKED\n", "kept.log": "TRACKED\n"})
    commit(fleet.work, {".gitignore": ".env\n*.log\nnode_modules/\nprivate/\n"})
    return str(fleet.work / "pkg")


@pytest.fixture
def surroundings(fleet):
    lay_out(fleet.work, dict.fromkeys((".env", "lib/a.log", "private/key", "lib/my [draft]"), "hush\n"))
    lay_out(fleet.work, {"node_modules/c": "DEPENDENCY\n", "pkg/.env": "OWN\n"})


@pytest.mark.parametrize("worktree", [False, True])
async def test_a_package_reads_tracked_files_and_dependencies_and_nothing_else(fleet, package, surroundings, worktree):
    shown, *read, denied, searched, written = await play(
        fleet,
        bash("cat ../lib/b ../kept.log ../node_modules/c .env; grep -rs hush ..; touch ../lib/b 2>&- || echo fixed"),
        calls("read", file_path="../lib/b"),
        calls("read", file_path="../node_modules/c"),
        calls("read", file_path="../private/key"),
        calls("grep", pattern="hush|TRACKED", path=".."),
        calls("write", file_path="../lib/new", content=""),
        cwd=package,
        worktree=worktree,
    )
    assert shown == f"TRACKED\nTRACKED\nDEPENDENCY\nOWN\nfixed\n{OK}"
    assert ("TRACKED" in read[0], "DEPENDENCY" in read[1], "TRACKED" in searched) == (True, True, True)
    assert ("hush" in denied + searched, "only read" in written) == (False, True)


async def test_an_ignored_file_does_not_become_readable_by_being_named_in_the_index(fleet, package, surroundings):
    names = (".env", "private", "lib/a.log")
    entries = " ".join(f"--cacheinfo 100644,$(git rev-parse HEAD:lib/b),{name}" for name in names)
    added, searched = await play(
        fleet, bash(f"git update-index --add {entries}"), bash("grep -rs hush .."), cwd=package
    )
    assert (added, "hush" in searched) == (OK, False)


async def test_a_packages_policy_is_remembered_until_a_file_appears_beside_it(fleet, model, package, monkeypatch):
    asked, withheld, counts = [], repository.withheld, []
    monkeypatch.setattr(repository, "withheld", lambda *given: asked.append(given) or withheld(*given))

    def looks(new_files):
        def respond(request):
            counts.append(len(asked))
            lay_out(fleet.work, new_files)
            return bash("grep -rs hush ..; true")

        return respond

    cast(model, trunk=[*[looks({})] * 10, looks({"lib/new": "hush\n"})])
    await fleet.run(cwd=package)
    assert (0 < counts[-1] < 10, len(asked) > counts[-1], "hush\n" in "".join(results(model))) == (True, True, False)


async def test_a_package_commits_and_undo_takes_the_commit_back(fleet, model, package, surroundings):
    before = git(fleet.work, "rev-parse", "HEAD"), git(fleet.work, "status", "-s")
    cast(model, trunk=[COMMIT, bash("touch ../.git/hooks/pre-commit")])
    trunk = await fleet.run(cwd=package)
    assert (results(model)[0], "Read-only" in results(model)[1]) == (OK, True)
    assert git(fleet.work, "show", "--name-only", "--format=%s") == "mine\n\npkg/a"
    await fleet.call("undo", id=trunk["id"])
    assert (git(fleet.work, "rev-parse", "HEAD"), git(fleet.work, "status", "-s")) == before


async def test_with_very_many_untracked_files_their_folder_is_left_out(fleet, package, monkeypatch):
    monkeypatch.setattr(repository, "_MOST_COVERS", 3)
    lay_out(fleet.work, {f"lib/{number}.log": "hush" for number in range(5)})
    [found] = await play(fleet, bash("cat ../kept.log; grep -rs hush .."), cwd=package)
    assert ("TRACKED" in found, "hush" in found, "untracked files: ../lib" in found) == (True, False, True)


@pytest.mark.parametrize("worktree", [False, True])
async def test_commits_and_tags_work_where_the_repository_asks_for_signing(fleet, worktree):
    for key in ("commit.gpgSign", "tag.gpgSign"):
        git(fleet.work, "config", key, "true")
    assert await play(fleet, COMMIT, bash("git tag -m one v1"), worktree=worktree) == [OK, OK]
    assert git(fleet.work, "log", "-1", "--format=%s", "v1") == "mine"


async def test_a_branch_named_fleetd_is_no_obstacle(fleet, model):
    git(fleet.work, "branch", "fleetd")
    cast(model, trunk=[COMMIT])
    branch = (await fleet.run(worktree=True))["worktree"]["branch"]
    assert (branch.split("/")[0], git(fleet.work, "log", "-1", "--format=%s", branch)) == ("fleetd-agents", "mine")


async def test_git_claims_no_upstream_that_it_could_not_record(fleet):
    git(fleet.work, "remote", "add", "origin", str(fleet.work))
    for name in ("one", "two"):
        git(fleet.work, "update-ref", f"refs/remotes/origin/{name}", "HEAD")
    guessed, asked = await play(fleet, bash("git switch one"), bash("git switch --track origin/two"))
    assert guessed == f"Switched to a new branch 'one'\n{OK}"
    assert "set up to track" not in asked or "could not record the upstream" in asked


async def test_git_works_in_a_repository_of_another_user(fleet):
    """The variable is git's own way to act as if the repository were somebody else's."""
    assert await play(fleet, bash("GIT_TEST_ASSUME_DIFFERENT_OWNER=1 git status -s")) == [OK]


@pytest.mark.parametrize("overlays", [True, False])
async def test_tools_find_their_downloads_and_no_credentials(fleet, monkeypatch, overlays):
    async def never(_):
        return False

    if not overlays:
        monkeypatch.setattr(shell, "overlays_work", never)
    folders = (".cache/pre-commit", ".gradle/wrapper", ".cache/ms-playwright", ".cache/pypoetry/artifacts", ".mine")
    lay_out(fleet.home, {f"{folder}/x": "1" for folder in folders} | {".gradle/gradle.properties": "hush"})
    lay_out(fleet.work, {"gradlew": ""})
    fleet.config.write_text('caches = ["~/.mine"]\n')
    before, files = picture(fleet.home), " ".join(f"~/{folder}/x" for folder in folders)
    text = f"cat {files} ~/.gradle/*.properties 2>&-; echo 2 | tee {files} >/dev/null 2>&1; cat ~/.gradle/wrapper/x"
    assert (await play(fleet, bash(text)), picture(fleet.home)) == ([f"111112\n{OK}"], before)


@pytest.mark.parametrize("folder", ["~/", "~/.gradle", "~/.ssh/cache", "relative"])
async def test_the_config_cannot_add_a_folder_of_credentials_to_the_caches(fleet, folder):
    fleet.config.write_text(f'caches = ["{folder}"]\n')
    assert "caches:" in str(await fleet.refusal("spawn", prompt="go", cwd=os.fspath(fleet.work)))


async def test_a_repository_with_reftable_gets_a_newer_git_that_no_agent_can_have_planted(fleet, monkeypatch):
    for name, version in (("home/old", "2.39.5"), ("work/planted", "2.50.0"), ("home/new", "2.45.0")):
        lay_out(fleet.root, {f"{name}/git": f"#!/bin/sh\necho git version {version}\n"})
        (fleet.root / name / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{fleet.home}/old:{fleet.work}/planted:{fleet.home}/new")
    with refused("needs git 2.45"):
        runner._newer_program()
    monkeypatch.setattr(runner, "STARTED", float("inf"))
    assert runner._newer_program() == f"{fleet.home}/new/git"
