import random

import genai_prices
import pytest

from fleetd.fleet.costs import PICO
from fleetd.model.prices import UNPRICED, ModelSettings, PriceList, configured
from fleetd.model.stream import CacheCreation, TokenUsage

published = PriceList().find
MODELS = ["claude-sonnet-5-6", "claude-opus-5-6", "claude-fable-5-2", "claude-haiku-5-5"]


def splits():
    """Fresh input, cache writes, cache reads and output, on both sides of each tier's edge."""
    dice = random.Random(1)
    for total in [1, 99_999, 100_000, 100_001, 200_000, 200_001, 1_000_000] * 8:
        low, high = sorted(dice.choice([0, total, dice.randint(0, total)]) for _ in range(2))
        yield low, high - low, total - high, dice.randint(0, 128_000)


@pytest.mark.parametrize("name", MODELS)
def test_a_cost_is_what_genai_prices_calculates(name):
    price, _ = published(name)
    for fresh, written, read, output in splits():
        ours = TokenUsage(fresh, written, read, output, CacheCreation(written // 3))
        theirs = genai_prices.Usage(
            input_tokens=fresh + written + read,
            cache_write_tokens=written,
            cache_write_1h_tokens=written // 3,
            cache_read_tokens=read,
            output_tokens=output,
        )
        cost = price.cost(ours, output)
        assert cost.pico == genai_prices.calc_price(theirs, name, provider_id="anthropic").total_price * PICO
        assert (cost.tokens, cost.cached) == (fresh + written + output, read)


@pytest.mark.parametrize("name", MODELS)
def test_a_reservation_covers_every_way_that_its_request_can_be_billed(name):
    price, _ = published(name)
    for fresh, written, read, output in splits():
        dearest = price.cost(TokenUsage(fresh, written, read, output, inference_geo="us"), output)
        assert dearest.pico <= price.reserve(fresh + written + read, output).pico


def test_inference_in_the_us_costs_a_tenth_more():
    price, _ = published("claude-sonnet-5-6")
    costs = [price.cost(TokenUsage(10**6, inference_geo=geo), 10**5).pico / PICO for geo in (None, "global", "us")]
    assert costs == [3.0, 3.0, 3.3]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("anthropic/claude-sonnet-5.6", "claude-sonnet-5-6"),
        ("openrouter/anthropic/claude-5.6-sonnet:thinking", "claude-sonnet-5-6"),
        ("anthropic.claude-sonnet-5-6", "claude-sonnet-5-6"),
        ("bedrock/global.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("us.anthropic.claude-3-5-haiku-20241022-v1:0:200k", "claude-3-5-haiku"),
        ("arn:aws:bedrock:us-east-1::foundation-model/anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("publishers/anthropic/models/claude-opus-4-5@20251101", "claude-opus-4-5"),
        ("vertex_ai/claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet"),
        ("claude-sonnet-4-20250514", "claude-sonnet-4-0"),
        ("claude-opus-5-2026-07-01", "claude-opus-5"),
        ("Claude Haiku 5.5", "claude-haiku-5-5"),
        ("CLAUDE_FABLE_5_2", "claude-fable-5-2"),
        ("claude-opus-5-6-latest", "claude-opus-5-6"),
        ("claude-opus-5[1m]", "claude-opus-5"),
        ("databricks-claude-sonnet-5-6", "claude-sonnet-5-6"),
        ("opus-5.6", "claude-opus-5-6"),
    ],
)
def test_a_claude_model_has_its_own_price_under_any_spelling(spelling, name):
    theirs = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=100), name, provider_id="anthropic"
    )
    assert published(spelling).price.cost(TokenUsage(1000), 100).pico == theirs.total_price * PICO


@pytest.mark.parametrize("prefix", ["us", "bedrock/eu", "arn:aws:bedrock:ap-south-1:1:inference-profile/apac"])
def test_a_bedrock_region_costs_a_tenth_more(prefix):
    assert (
        published(f"{prefix}.anthropic.claude-sonnet-5-6-v1:0").price.cost(TokenUsage(10**6), 0).pico == 22 * PICO // 10
    )


@pytest.mark.parametrize(
    "name",
    ["claude-opus-9-9", "claude-haiku-5.55", "claude-haiku-4-5-1", "claude-5-6-poem", "claude-opus-5-6-fast", "claude"],
)
def test_a_new_claude_model_costs_no_less_than_any_known_one(name):
    for fresh, written, read, output in splits():
        usage = TokenUsage(fresh, written, read)
        known = [published(other).price.cost(usage, output).pico for other in (*MODELS, "claude-opus-4-1")]
        assert published(name).price.cost(usage, output).pico == max(known)


@pytest.mark.parametrize("name", ["qwen-3.5", "magnum-opus", "Qwen3.5-27B-Claude-4.6-Opus-Distilled.gguf"])
def test_another_model_is_not_taken_for_claude(name):
    assert published(name).price is UNPRICED


def test_an_unknown_model_has_no_price_until_the_config_gives_one():
    assert published("my-local-model") == (UNPRICED, None)
    assert configured(ModelSettings(context_window=4096)) is None
    price = configured(ModelSettings(input=0.1, output=0.3))
    assert price.cost(TokenUsage(10**6, 10**6, 10**6), 10**6).pico == (100 + 125 + 100 + 300) * PICO // 1000
