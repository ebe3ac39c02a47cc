"""agno, on the SDK's fastest HTTP client."""

import anthropic
import harness
from agno.agent import Agent
from agno.models.anthropic import Claude


async def set_up(job):
    client = anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient(), open_telemetry=False)

    async def run(prompt):
        agent = Agent(model=Claude(id=harness.MODEL, async_client=client), tools=[harness.read], telemetry=False)
        async for _ in agent.arun(prompt, stream=True):
            pass

    return run


harness.main(set_up)
