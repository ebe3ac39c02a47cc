"""The token counts that the API reports."""

from typing import Annotated

from msgspec import Meta, Struct

# A count outside this range is a server's fault, which must neither refill a wallet nor overflow the bill.
Count = Annotated[int, Meta(ge=0, le=20_000_000)]


class CacheCreation(Struct):
    ephemeral_1h_input_tokens: Count | None = None


class Usage(Struct):
    """The three input counts are disjoint. A count is None until the API has reported it."""

    input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_creation: CacheCreation | None = None
    inference_geo: str | None = None

    @property
    def input(self) -> int:
        return (self.input_tokens or 0) + (self.cache_creation_input_tokens or 0) + (self.cache_read_input_tokens or 0)

    def update(self, later: "Usage") -> None:
        """Later counts are cumulative, so they replace earlier ones."""
        for field in self.__struct_fields__:
            if (value := getattr(later, field)) is not None:
                setattr(self, field, value)
