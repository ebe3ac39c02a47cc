"""Bedrock, Vertex and Foundry, through the SDK's client for each."""

import asyncio
from typing import Any

import anthropic
import msgspec
from anthropic import APIRequest, AsyncAPIResponse, AsyncCallNext

from fleetd.model.endpoints import Endpoint, ProviderKind
from fleetd.model.provider import ModelInfo
from fleetd.model.sdk import SdkProvider

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_AZURE_SCOPE = "https://ai.azure.com/.default"


class _Cloud(SdkProvider):
    """A cloud has no Models API. Finding its credentials can mean files, programs and the network, so a thread does."""

    has_models_api = False

    def __init__(self, endpoint: Endpoint, stall_timeout: float) -> None:
        super().__init__(endpoint, stall_timeout)
        self._making = asyncio.Lock()
        self._secret = endpoint.key.secret if endpoint.key else None

    async def _client(self) -> Any:
        async with self._making:
            self._made = self._made or await asyncio.to_thread(self._make_client)
        return self._made

    async def describe(self, model: str) -> ModelInfo | None:
        return ModelInfo()


class _RewritingCloud(_Cloud):
    """The SDK moves the model from the body to the path, so it needs the body as a dict."""

    def _arguments(self, path: str, body: bytes) -> dict[str, Any]:
        return {"path": path, "body": msgspec.json.decode(body)}


class Bedrock(_RewritingCloud):
    def _make_client(self) -> Any:
        import boto3  # noqa: F401  (the SDK would import it on the event loop)

        return anthropic.AsyncAnthropicBedrock(
            api_key=self._secret,
            aws_region=self._endpoint.region,
            aws_profile=None if self._secret else self._endpoint.profile,
            middleware=[_unchanged],
            **self._client_options,
        )

    def _stream_errors(self) -> tuple[type[Exception], ...]:
        from botocore.eventstream import ParserError

        return (*super()._stream_errors(), ParserError, ValueError, LookupError)


async def _unchanged(request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
    """A client that has middleware turns AWS's binary event stream into the server-sent events that the API sends."""
    return await call_next(request)


class Vertex(_RewritingCloud):
    def _make_client(self) -> Any:
        import google.auth

        credentials, project = (None, None) if self._secret else google.auth.default(scopes=[_GOOGLE_SCOPE])
        if not (project := self._endpoint.project or project):
            raise ValueError(f"no project is known: set `project` under [providers.{self._endpoint.name}]")
        return anthropic.AsyncAnthropicVertex(
            region=self._endpoint.region or "",
            project_id=project,
            access_token=self._secret,
            credentials=credentials,
            **self._client_options,
        )


class Foundry(_Cloud):
    def _make_client(self) -> Any:
        if self._secret:
            return anthropic.AsyncAnthropicFoundry(api_key=self._secret, **self._client_options)
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider

        token = get_bearer_token_provider(DefaultAzureCredential(), _AZURE_SCOPE)
        return anthropic.AsyncAnthropicFoundry(
            api_key="", azure_ad_token_provider=lambda: asyncio.to_thread(token), **self._client_options
        )


CLOUDS: dict[ProviderKind, type[SdkProvider]] = {
    ProviderKind.BEDROCK: Bedrock,
    ProviderKind.VERTEX: Vertex,
    ProviderKind.FOUNDRY: Foundry,
}
