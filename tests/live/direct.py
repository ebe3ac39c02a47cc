"""The part of `make live` that sends its own requests through fleetd's transport, to see what a tree cannot show."""

import base64
import secrets
import time
from itertools import pairwise

from msgspec.structs import replace

from fleetd.fleet.costs import PICO
from fleetd.model import features, key_trial, prices, repair
from fleetd.model.catalog import Catalog
from fleetd.model.conversation import OVERHEAD, Conversation, Preamble, RequestSettings, ToolSpec
from fleetd.model.entries import Entry, Role, calls_in, raw_blocks, result_entry
from fleetd.model.failures import Blame, Remedy
from fleetd.model.stream import Response
from fleetd.model.transport import Transport
from fleetd.protocol.agents import Effort
from fleetd.runtime.clock import SystemClock

MOST_USD = 0.35
CHEAP_MODEL = "claude-haiku-4-5"
_MAX_TOKENS = 2_000
_NOTE = ToolSpec("note", "Save a note.", {"type": "object", "properties": {"text": {"type": "string"}}})
_TASK = "Call `note` once, with a story of 300 words about a kettle. When it has returned, answer with one word."
NO_PICTURE = ("image/png", base64.b64encode(b"\x89PNG\r\n\x1a\n and nothing that a decoder can use").decode())


class CannotGoOn(Exception):
    pass


class TimedResponse(Response):
    def __init__(self):
        super().__init__()
        self.input_times = []  # when a tool call began, and when each piece of its input came

    def feed(self, chunk):
        begins = b"content_block_start" in chunk and b"tool_use" in chunk
        self.input_times += [time.monotonic() for _ in range(begins + chunk.count(b"input_json_delta"))]
        super().feed(chunk)

    @property
    def streamed_input(self):
        """Input that is held back comes after one silence, which is then most of the wait."""
        gaps = [later - earlier for earlier, later in pairwise(self.input_times)]
        return len(gaps) > 2 and max(gaps) < sum(gaps) / 2


def said(text):
    return Entry(Role.USER, raw_blocks([{"type": "text", "text": text}]))


def conversation_of(history):
    conversation = Conversation(Preamble.of("You are part of a test of an API client.", [_NOTE]))
    for entry in history:
        conversation.append(entry)
    return conversation


class Requests:
    """Each check yields claims, with whether they hold. No request is sent that could take `usd` past `MOST_USD`."""

    def __init__(self, credentials, settings):
        self.settings, self.usd = settings, 0.0
        self.transport = Transport(credentials, settings.routes(), settings.stall_timeout)
        self.catalog = Catalog(self.transport, SystemClock())

    async def send(self, name, history, *, effort=Effort.LOW, for_an_hour=False, renews=False):
        model = await self.catalog.model(name, self.settings.of_model(name))
        conversation, response = conversation_of(history), TimedResponse()
        settings = RequestSettings(model, effort, for_an_hour and model.hour_cache)
        most = model.price.reserve(conversation.bound, _MAX_TOKENS, for_an_hour=for_an_hour).forfeited()
        if self.usd + most.pico / PICO > MOST_USD:
            raise CannotGoOn(f"the next request to {name} could pass the limit. Choose a cheaper `model`")
        if renews:
            body = conversation.renewal(settings, conversation.position)
        else:
            body = conversation.request(settings, _MAX_TOKENS)
        await self.transport.send(name, body, response, is_renewal=renews)
        if response.failure and response.failure.remedy is Remedy.SEND_AGAIN:
            return await self.send(name, history, effort=effort, for_an_hour=for_an_hour, renews=renews)
        if response.billable:
            usage = response.usage
            known = response.complete and usage.input and usage.output_tokens is not None
            cost = model.price.cost(usage, usage.output_tokens, for_an_hour=for_an_hour) if known else most
            self.usd += cost.pico / PICO
        return response

    async def answer(self, *args, **options):
        response = await self.send(*args, **options)
        if response.failure:
            raise CannotGoOn(self.transport.credentials.scrub(response.failure.reason))
        return response

    def refused(self, name):
        return self.transport.refused_features(self.transport.endpoint(name).base_url, name)

    async def key(self):
        routes, name = self.transport.routes, self.settings.model
        trial = await key_trial.try_key(self.transport, routes.models.get(name), None, name)
        if trial.verdict in ("refused", "unusable"):
            raise CannotGoOn(trial.problem)
        yield "a free call takes the key, with the workspace header if one is configured", trial.verdict == "works"
        if routes.workspace_id and name not in routes.models:
            self.transport.routes = replace(routes, workspace_id=None)
            bare = await key_trial.try_key(self.transport, None, None, name)
            self.transport.routes = routes
            yield (
                "without that header, the key works or the error names it",
                "workspace_id" in (bare.problem or "workspace_id"),
            )

    async def capabilities(self):
        cheap = self.settings.worker_model or CHEAP_MODEL
        for name in dict.fromkeys((self.settings.model, cheap)):
            if (info := await self.transport.describe(name)) and info.capabilities:
                told = features.abilities(info.capabilities, features.Abilities(), set())
                yield (
                    f"the capabilities of {name} are those that its name suggests",
                    told == features.of_claude(prices.identity_of(name)),
                )
        await self.answer(cheap, [said("Answer with one word.")], effort=Effort.XHIGH)
        yield f"{cheap} takes what it is sent when the effort is xhigh", not self.refused(cheap)

    async def conversation(self):
        name = self.settings.model
        filler = f"Ignore this list, number {secrets.token_hex(4)}:\n" + "".join(f"{n} é\n" for n in range(1_500))
        history = [said(filler), said(_TASK)]
        first = await self.answer(name, history, for_an_hour=True)
        model, conversation = await self.catalog.model(name, self.settings.of_model(name)), conversation_of(history)
        count = await self.transport.count_tokens(name, conversation.request(RequestSettings(model, Effort.LOW), None))
        billed, margin = first.usage.input, 10 if model.on_anthropic else 2
        yield (
            f"the billed input ({billed}) is within the bound by bytes ({conversation.bound})",
            0 < billed <= conversation.bound,
        )
        yield (
            f"it is within the margin of count_tokens ({count})",
            bool(count) and billed <= count + count // margin + OVERHEAD,
        )
        hourly = first.usage.cache_creation and first.usage.cache_creation.ephemeral_1h_input_tokens
        yield "a one-hour cache entry is written", bool(hourly)
        yield "a tool's input streams while it is written", first.streamed_input

        renewal = await self.send(name, history, for_an_hour=True, renews=True)
        read = renewal.usage.cache_read_input_tokens or 0
        yield (
            "a renewal with max_tokens 0 reads the entry, and bills no output",
            read > billed / 2 and not renewal.usage.output_tokens,
        )

        if not (calls := calls_in(content := first.content() or [])):
            raise CannotGoOn("the model did not call the tool")
        history.append(Entry(Role.ASSISTANT, raw_blocks(content), size=billed + first.usage.output_tokens))
        history += [result_entry(call.id, "Saved.", is_error=False, images=[NO_PICTURE]) for call in calls]
        rejected = await self.send(name, history, for_an_hour=True)
        is_blamed = bool(rejected.failure) and rejected.failure.blame is Blame.IMAGE
        yield "a damaged image is rejected at no cost, in words that fleetd knows", is_blamed and not rejected.billable
        last = await self.answer(name, repair.without_images(history, too_many=False)[0], for_an_hour=True)
        yield (
            "without the image, the conversation goes on from the cache",
            (last.usage.cache_read_input_tokens or 0) > billed / 2,
        )
        yield (
            f"no optional feature was refused {sorted(map(str, self.refused(name))) or ''}".strip(),
            not self.refused(name),
        )

    async def claims(self):
        try:
            for check in (self.key, self.capabilities, self.conversation):
                try:
                    async for claim in check():
                        yield claim
                except CannotGoOn as error:
                    yield f"the check of the {check.__name__} stopped: {error}", False
                    if check == self.key:
                        return
        finally:
            await self.transport.close()
