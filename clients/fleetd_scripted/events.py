"""A reply as server-sent events."""

import msgspec

from fleetd_scripted.script import BilledTokens, Json


def frame(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def opening(model: str, bill: BilledTokens) -> bytes:
    usage = {
        "input_tokens": bill.input,
        "cache_creation_input_tokens": bill.written,
        "cache_read_input_tokens": bill.read,
        "output_tokens": 1,
    }
    message = {"id": "msg_scripted", "type": "message", "role": "assistant", "model": model, "content": []}
    return frame("message_start", message={**message, "stop_reason": None, "stop_sequence": None, "usage": usage})


def content(blocks: list[Json], piece: int) -> list[bytes]:
    frames = []
    for index, block in enumerate(blocks):
        start, deltas = _split(block, piece)
        frames.append(frame("content_block_start", index=index, content_block=start))
        frames += [frame("content_block_delta", index=index, delta=delta) for delta in deltas]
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
