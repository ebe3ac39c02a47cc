"""A kill -9 leaves the journal's files as they are at that moment, so a copy of them is the same as a kill."""

import copy

import pytest

from fleetd.store.journal import Journal
from tests.support.ordeal import Ordeal


def files_of(fleet):
    return [fleet.state / "journal.db", fleet.state / "journal.db-wal", fleet.work / "ran"]


async def crashes_of_one_run(fleet, seed, moment):
    """For each commit, the files and the outside world as they were at that moment."""
    ordeal, crashes, commit = Ordeal(fleet, seed, fault_rate=0.3), [], Journal.commit

    def crash():
        files = {file: file.read_bytes() for file in files_of(fleet) if file.exists()}
        crashes.append((files, copy.deepcopy(ordeal.world)))

    def watched(journal):
        changes = journal.dirty
        if changes and moment == "before":
            crash()
        commit(journal)
        if changes and moment == "after":
            crash()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "commit", watched)
        await ordeal.finish()
    assert (await ordeal.audit())[1] == 0
    assert ordeal.faults
    assert ordeal.world.top_ups
    assert ordeal.world.answered_cards
    return crashes


@pytest.mark.timeout(720)  # It takes 40 seconds on a busy machine, which is too near to the usual limit.
@pytest.mark.parametrize("seed", [1, 4])
@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_run_survives_a_kill_at_every_commit(fleet, seed, moment):
    crashes, interrupted = await crashes_of_one_run(fleet, seed, moment), 0
    for number, (files, world) in enumerate(crashes):
        print(f"recovering from a kill just {moment} commit {number + 1} of {len(crashes)}")
        await fleet.stop()
        for file in files_of(fleet):
            file.unlink(missing_ok=True)
        for file, content in files.items():
            file.write_bytes(content)
        ordeal = Ordeal(fleet, seed, fault_rate=0, world=world)
        await fleet.start()
        await ordeal.finish()
        interrupted += (await ordeal.audit())[1]
        assert len((await fleet.call("agents", trunks=True, ended=True))["agents"]) == 1
    assert interrupted >= 2  # or no kill came while each command ran
