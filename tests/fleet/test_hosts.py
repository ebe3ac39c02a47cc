import pytest

from fleetd.fleet.hosts import MOST_HOSTS, checked, parse
from fleetd.protocol.errors import FleetError


@pytest.mark.parametrize(
    ("entry", "wanted", "covered"),
    [
        ("example.com", "example.com:443", True),
        ("example.com", "EXAMPLE.com.:80", True),
        ("example.com", "example.com:22", False),
        ("example.com", "api.example.com:443", False),
        ("example.com:8443", "example.com:8443", True),
        ("example.com:8443", "example.com:443", False),
        ("example.com:443", "example.com", False),
        ("*.example.com", "a.b.example.com:443", True),
        ("*.example.com", "*.b.example.com", True),
        ("*.example.com", "example.com:443", False),
        ("*.example.com", "badexample.com:443", False),
        ("*.example.com", "a.example.com.evil.org:443", False),
        ("a.example.com", "*.example.com", False),
        ("localhost:5432", "127.0.0.1:5432", True),
        ("localhost:5432", "[::ffff:127.0.0.1]:5432", True),
        ("localhost:5432", "localhost:5433", False),
    ],
)
def test_what_an_entry_covers(entry, wanted, covered):
    assert parse(entry).covers(parse(wanted)) == covered


def test_entries_get_one_ascii_spelling():
    given = [" Example.COM. ", "example.com", "\u0430pple.com", "[0:0::1]:80", "[2001:DB8::1]", "packages"]
    assert checked(given, "hosts") == ["example.com", "xn--pple-43d.com", "localhost:80", "[2001:db8::1]", "packages"]


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "*.com", "a.*.com", "*.1.2.3.4", "localhost", "127.0.0.1", "a.com:0", "a.com:65536", "a.com:x"),
        *("https://a.com", "a.com/x", "me@a.com", "a.com,b.com", "a b", "a\n.com", "\x1b[2K", "0x7f.1", "2130706433"),
        *("a" * 64 + ".com", "a..com", "[fe80::1%eth0]", "\ud800"),
    ],
    ids=ascii,
)
def test_a_bad_entry_is_refused_with_the_forms_that_work(entry):
    with pytest.raises(FleetError, match=r"allow_hosts: .*Write it like"):
        checked([entry], "allow_hosts")


def test_the_list_is_bounded():
    with pytest.raises(FleetError, match="Use wildcards"):
        checked([f"h{number}.example.com" for number in range(MOST_HOSTS + 1)], "hosts")
