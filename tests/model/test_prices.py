import random

import genai_prices
import pytest

from fleetd.fleet.records import PICO
from fleetd.model.prices import UNPRICED, ModelSettings, configured, published
from fleetd.model.usage import CacheCreation, Usage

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
        ours = Usage(fresh, written, read, output, CacheCreation(written // 3))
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
        dearest = price.cost(Usage(fresh, written, read, output, inference_geo="us"), output)
        assert dearest.pico <= price.reserve(fresh + written + read, output).pico


def test_inference_in_the_us_costs_a_tenth_more():
    price, _ = published("claude-sonnet-5-6")
    costs = [price.cost(Usage(10**6, inference_geo=geo), 10**5).pico / PICO for geo in (None, "global", "us")]
    assert costs == [3.0, 3.0, 3.3]


def test_an_unknown_model_has_no_price_until_the_config_gives_one():
    assert published("my-local-model") == (UNPRICED, None)
    assert configured(ModelSettings(context_window=4096)) is None
    price = configured(ModelSettings(input=0.1, output=0.3))
    assert price.cost(Usage(10**6, 10**6, 10**6), 10**6).pico == (100 + 125 + 100 + 300) * PICO // 1000
