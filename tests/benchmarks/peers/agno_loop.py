"""agno: as it comes, or tuned, with uvloop and the SDK's aiohttp client. All its agents share one client."""

import anthropic
import harness
from agno.agent import Agent
from agno.models.anthropic import Claude


async def set_up(job):
    http = anthropic.DefaultAioHttpClient() if job["tuned"] else None
    client = anthropic.AsyncAnthropic(http_client=http, open_telemetry=False)

    async def run(prompt):
        agent = Agent(model=Claude(id=harness.MODEL, async_client=client), tools=[harness.read], telemetry=False)
        async for _ in agent.arun(prompt, stream=True):
            pass

    return run


harness.main(set_up)
