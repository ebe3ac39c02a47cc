"""kill -9 for the daemon that runs inside a test, so that a crash can meet the fake clock."""


async def crash(fleet, down_for=0.0):
    """The next daemon gets the journal's files as they are now, and none of what this one writes as it stops."""
    files = {file: file.read_bytes() for file in fleet.state.glob("journal.db*") if not file.name.endswith("-shm")}
    await fleet.stop()
    for file, content in files.items():
        file.write_bytes(content)
    fleet.clock.advance(down_for)
    await fleet.start()
