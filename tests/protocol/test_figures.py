import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetd.protocol.figures import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90m", 5400), ("1h30m", 5400), (" 1H 30M\r\n", 5400), ("1.5d", 129_600)]
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "m", "-1", "1e9", "nan", "inf", "1h30", "10ms", "٣s", pytest.param("1s" * 100_000, id="long")]
)
def test_anything_else_is_refused_with_the_forms_that_work(text):
    with pytest.raises(ValueError, match="1h30m"):
        parse_duration(text)


@settings(max_examples=300)
@given(st.text("0123456789.wdhms eE-+\n²", max_size=12) | st.text())
def test_any_text_is_a_finite_length_of_time_or_a_value_error(text):
    with suppress(ValueError):
        assert 0 <= parse_duration(text) < math.inf


@settings(max_examples=300)
@given(st.floats(0, 10**9))
def test_a_written_duration_reads_back_as_nearly_the_same(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.051)
