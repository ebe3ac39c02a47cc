"""The id by which the journal names a recording or a checkpoint in the store.

A sync takes longer than a small scan, so a scan that finds only the run's own changes is not synced. A power cut can
then lose a recording that the journal names. So its id also names the last one that was synced, and the time in which
the run has made changes since. From those two, the next scan finds the same changes again.
"""

from msgspec import Struct

from fleetd.fleet.tree_records import Activity


class RecordingId(Struct, frozen=True):
    newest: bytes
    synced: bytes
    start: int = 0
    end: int = 0

    def __str__(self) -> str:
        if self.newest == self.synced:
            return self.newest.hex()
        return f"{self.newest.hex()} {self.synced.hex()} {self.start} {self.end}"

    def followed_by(self, newest: bytes, activities: list[Activity], now: int) -> "RecordingId":
        """The id of a later recording that is not synced, and that has the changes which these activities made."""
        return RecordingId(newest, self.synced, self.start or min(each.start for each in activities), now)

    def unsynced_work(self, root: str) -> Activity:
        return Activity("", root, [b"/"], "", self.start, self.end, is_late=True)


def parse_id(id: str) -> RecordingId:
    if " " not in id:
        return RecordingId(bytes.fromhex(id), bytes.fromhex(id))
    newest, synced, start, end = id.split()
    return RecordingId(bytes.fromhex(newest), bytes.fromhex(synced), int(start), int(end))
