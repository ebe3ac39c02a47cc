"""A reply as server-sent events."""

from collections.abc import Container

import msgspec

from fleetd_scripted.script import BilledTokens, Json


def frame(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def message(model: str, bill: BilledTokens, output: int, stop: str | None = None) -> Json:
    """A message with no content."""
    usage = {
        "input_tokens": bill.input,
        "cache_creation_input_tokens": bill.written,
        "cache_creation": {
            "ephemeral_5m_input_tokens": bill.written - bill.for_an_hour,
            "ephemeral_1h_input_tokens": bill.for_an_hour,
        },
        "cache_read_input_tokens": bill.read,
        "output_tokens": output,
    }
    head = {"id": "msg_scripted", "type": "message", "role": "assistant", "model": model, "content": []}
    return {**head, "stop_reason": stop, "stop_sequence": None, "usage": usage}


def opening(model: str, bill: BilledTokens) -> bytes:
    return frame("message_start", message=message(model, bill, 1))


def content(blocks: list[Json], piece: int, buffered_tools: Container[str] = ()) -> list[bytes]:
    """The frames of a paced stream. The input of a buffered tool comes all at once, after a silence."""
    frames = []
    for index, block in enumerate(blocks):
        start, deltas = _split(block, piece)
        pieces = [frame("content_block_delta", index=index, delta=delta) for delta in deltas]
        if block["type"] == "tool_use" and block["name"] in buffered_tools:
            pieces = [b""] * (len(pieces) - 1) + [b"".join(pieces)]
        frames += [frame("content_block_start", index=index, content_block=start), *pieces]
        frames.append(frame("content_block_stop", index=index))
    return frames


def closing(stop: str, bill: BilledTokens) -> list[bytes]:
    delta = {"stop_reason": stop, "stop_sequence": None}
    return [frame("message_delta", delta=delta, usage={"output_tokens": bill.output}), frame("message_stop")]


def _split(block: Json, piece: int) -> tuple[Json, list[Json]]:
    def deltas(kind: str, field: str, whole: str) -> list[Json]:
        return [{"type": kind, field: whole[at : at + piece]} for at in range(0, len(whole), piece)]

    if block["type"] == "text":
        return {**block, "text": ""}, deltas("text_delta", "text", block["text"])
    if block["type"] == "tool_use":
        whole = msgspec.json.encode(block["input"]).decode()
        return {**block, "input": {}}, deltas("input_json_delta", "partial_json", whole)
    signature = {"type": "signature_delta", "signature": block["signature"]}
    start = {**block, "thinking": "", "signature": ""}
    return start, [*deltas("thinking_delta", "thinking", block["thinking"]), signature]
