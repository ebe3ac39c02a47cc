"""pydantic-ai, on the SDK's fastest HTTP client. With a `limit`, all the agents share one usage count and limit."""

from contextlib import suppress

import anthropic
import harness
from pydantic_ai import Agent, RunUsage, UsageLimitExceeded, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider


async def receive(context, events):
    async for _ in events:
        pass


async def set_up(job):
    client = anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient(), open_telemetry=False)
    model = AnthropicModel(harness.MODEL, provider=AnthropicProvider(anthropic_client=client))
    agent = Agent(model, tools=[harness.read])
    limits = UsageLimits(request_limit=None, total_tokens_limit=job.get("limit"))
    shared = RunUsage() if "limit" in job else None

    async def run(prompt):
        with suppress(UsageLimitExceeded):
            await agent.run(prompt, usage=shared, usage_limits=limits, event_stream_handler=receive)

    return run


harness.main(set_up)
