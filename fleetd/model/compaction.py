"""When a conversation must be replaced by a summary, and what goes into the new one."""

from msgspec.structs import replace

from fleetd.fleet.findings import clip
from fleetd.model import repair
from fleetd.model.catalog import Model
from fleetd.model.conversation import Conversation
from fleetd.model.entries import Entry, Role, encode, escape_mail_tags, notice, opened, raw_blocks, result_text
from fleetd.protocol import sizes
from fleetd.protocol.results import Source

_WINDOW_SHARE = 0.7
_TIER_SHARE = 0.85
_MOST_BYTES = 20_000_000  # a request may be 32 MB, and images take far more bytes than tokens
_TRANSCRIPT_BLOCK_CHARS = 2_000

SUMMARY_PROMPT = notice(
    "This conversation is about to be replaced by a summary, and you will go on from that summary alone. Write it now, "
    "as plain text, and call no tool. Include: the task and every instruction that still applies; what you have found "
    "and decided, with exact paths, names, commands and errors; the results that your workers returned; the files that "
    "you changed; and what remains to do, starting with the very next step."
).blocks[0]

_RESUMED = (
    "Your conversation was too long, and has been replaced by what follows. The instructions above are repeated word "
    "for word, in order, and you may have carried some of them out already. Read a file again before you change it."
)
_DETACHED = "[There is no longer room for what was attached to the mail above: {names}.]"
_NOT_YOURS = " The first {count} of them came with your parent's conversation: their rules hold, but not their task."


def threshold_of(model: Model, compact_at: int) -> int:
    """The size in tokens at which a conversation is compacted: before the window is full, or the price rises."""
    return int(min(model.window * _WINDOW_SHARE, model.price.rises_at * _TIER_SHARE, compact_at))


def is_due(conversation: Conversation, threshold: int) -> bool:
    full = conversation.estimate > threshold and conversation.shrinkable > threshold // 4
    return full or (conversation.bytes_held > _MOST_BYTES and conversation.responses > 0)


def instructions(history: list[Entry], most_bytes: int) -> list[Entry]:
    """The instructions to carry over: always the agent's task and the latest one, then the newest others that fit."""
    kept = [replace(entry, carried=True, size=0) for entry in history if entry.keep]
    task = next((i for i, entry in enumerate(kept) if not entry.inherited), 0)
    chosen = {task, len(kept) - 1}
    for i in reversed(range(len(kept))):
        if i not in chosen and (size := len(kept[i].blocks[0])) <= most_bytes:
            chosen.add(i)
            most_bytes -= size
    return _with_fitting_attachments([entry for i, entry in enumerate(kept) if i in chosen], most_bytes)


def without_oversized(history: list[Entry], window: int) -> list[Entry]:
    """Drop the attachments that have been answered and would fill half of the window, which may be a new model's."""
    answered = len(repair.answered(history))
    return [
        _without_attachments(entry) if i < answered and entry.bound // 3 > window // 2 else entry
        for i, entry in enumerate(history)
    ]


def _with_fitting_attachments(kept: list[Entry], room: int) -> list[Entry]:
    """The latest instruction keeps its attachments, and the newest others keep theirs while there is room."""
    fitted, bytes_left = list[Entry](), sizes.ATTACHED_IMAGE_CHARS
    for entry in reversed(kept):
        size = sum(map(len, entry.blocks[1:]))
        tokens = entry.bound or size
        if fitted and (size > bytes_left or tokens > room):
            fitted.append(_without_attachments(entry))
        else:
            fitted.append(entry)
            bytes_left, room = bytes_left - size, room - tokens
    return fitted[::-1]


def _without_attachments(entry: Entry) -> Entry:
    if not entry.attached:
        return entry
    text = escape_mail_tags(_DETACHED.format(names=", ".join(each.name for each in entry.attached)))
    return replace(
        entry, blocks=[entry.blocks[0], *raw_blocks([{"type": "text", "text": text}])], bound=0, changed=None
    )


def shortened(instruction: Entry, most_chars: int) -> Entry:
    """Cut the middle out of an instruction that is too long for any request. Its envelope stays whole."""
    text = clip(instruction.decoded()[0]["text"], max(most_chars, _TRANSCRIPT_BLOCK_CHARS))
    plain = _without_attachments(instruction)
    return replace(plain, blocks=[*raw_blocks([{"type": "text", "text": text}]), *plain.blocks[1:]])


def summary_entry(summary: str, inherited: int) -> Entry:
    """The message that gives the summary. `inherited` counts the instructions that were given to the parent."""
    return notice(f"{_RESUMED}{_NOT_YOURS.format(count=inherited) if inherited else ''}\n\n{summary}")


def transcript(history: list[Entry], most_chars: int) -> str:
    """A shortened transcript, for when the model cannot write a summary. An earlier summary may take half of it."""
    earlier, lines = "", []
    for entry in history:
        for block in entry.decoded() if not entry.keep else ():
            if block["type"] == "text" and entry.role is Role.ASSISTANT:
                lines.append(f"You said: {block['text']}")
            elif block["type"] == "text" and entry.source is Source.FLEETD and _RESUMED in block["text"][:500]:
                earlier = clip(opened(block["text"]).partition("\n\n")[2], most_chars // 2) + "\n\n"
            elif block["type"] == "text":
                lines.append(f"From {entry.sender or entry.source}: {opened(block['text'])}")
            elif block["type"] == "tool_use":
                lines.append(f"You called {block['name']} with {encode(block['input']).decode()}")
            elif block["type"] == "tool_result":
                lines.append(f"Result: {result_text(block)}")
    each = max(_TRANSCRIPT_BLOCK_CHARS, most_chars // (4 * len(lines) or 1))
    return earlier + clip("\n".join(clip(line, each) for line in lines), max(most_chars - len(earlier), 2))
