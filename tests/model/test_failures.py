import time
from email.utils import formatdate

import pytest

from fleetd.model.failures import ApiError, Failure, Remedy, backoff, error_in, from_status


@pytest.mark.parametrize(
    ("status", "headers", "remedy"),
    [
        *[(status, {}, Remedy.RETRY) for status in (408, 409, 500, 502, 503)],
        *[(status, {}, Remedy.RETRY_A_FEW_TIMES) for status in (504, 524)],
        *[(status, {}, Remedy.RETRY_TOGETHER) for status in (429, 529)],
        *[(status, {}, Remedy.NONE) for status in (400, 401, 402, 403, 404, 422)],
        (413, {}, Remedy.SHORTEN),
        (500, {"x-should-retry": "false"}, Remedy.NONE),
        (400, {"x-should-retry": "true"}, Remedy.RETRY),
    ],
)
def test_each_status_has_its_remedy(status, headers, remedy):
    assert from_status(status, ApiError(), headers).remedy is remedy


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "inf"}, 3600),
        *[({"retry-after": odd}, 0) for odd in ("soon", "-3", "nan", "", f"1 Jan {10**30} 00:00:00 GMT")],
    ],
)
def test_retry_after_is_read_in_every_form(headers, seconds):
    assert from_status(429, ApiError(), headers).retry_after == seconds


def test_retry_after_may_be_a_date():
    assert 500 < from_status(429, ApiError(), {"retry-after": formatdate(time.time() + 600)}).retry_after <= 600


def test_the_wait_doubles_up_to_half_a_minute_and_is_never_less_than_the_api_asked_for():
    for failures, most in ((0, 0.5), (1, 1), (3, 4), (10_000, 30)):
        assert 0.75 * most <= backoff(Failure(Remedy.RETRY, ""), failures) <= most
    assert backoff(Failure(Remedy.RETRY, "", 90), 0) == 90


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (500, {"error": {"message": 'litellm.InternalServerError: {"type": "overloaded_error"}'}}, "is overloaded"),
        (400, {"error": {"message": "No connected db.", "code": "400"}}, "refused the key"),
        (400, [{"error": {"message": "Prompt is too long", "details": [{}]}}], "too long for the model"),
        (400, {"detail": {"error": "Input is too long"}}, "too long for the model"),
    ],
)
def test_a_gateways_error_is_read_for_what_it_means(status, body, said):
    assert said in from_status(status, error_in(body), {}).reason
