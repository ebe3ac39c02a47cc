"""Nothing here opens a connection: a route only says what would be dialled."""

from ipaddress import ip_address

import pytest

from fleetd.fleet.hosts import Host
from fleetd.workspace.network import addresses, registries
from fleetd.workspace.network.addresses import Scope, scope_of
from fleetd.workspace.network.routes import AllowList, Refused, Unreachable
from fleetd.workspace.network.upstream import upstream_for
from fleetd.workspace.network.variables import offline_mode, online_tools, with_proxy
from tests.support.sites import PUBLIC

SCOPES = {
    Scope.PUBLIC: f"{PUBLIC} 2606:4700::1111 ::ffff:{PUBLIC} 64:ff9b::{PUBLIC}",
    Scope.LOOPBACK: "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 2002:7f00:1::",
    Scope.LINK_LOCAL: "169.254.169.254 fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 168.63.129.16 fd00:ec2::254",
    Scope.PRIVATE: "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 fc00::1 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 224.0.0.1",
    Scope.OWN: "93.184.215.99 ::ffff:93.184.215.99",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, sites):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(registries, "_SYSTEM", str(tmp_path / "etc"))
    return tmp_path / "home"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def allowing(*entries, env=None, workspaces=()):
    return AllowList(lambda: entries, env or {}, workspaces)


async def packages(**options):
    return {str(host).removesuffix(":443") for host in await allowing("packages", **options).hosts()}


@pytest.mark.parametrize("scope", SCOPES)
def test_the_scope_of_an_address(scope):
    found = {text: scope_of(ip_address(text), {ip_address("93.184.215.99")}) for text in SCOPES[scope].split()}
    assert found == dict.fromkeys(found, scope)


def test_this_machines_addresses_are_read():
    assert ip_address("127.0.0.1") in addresses.own_addresses()


async def test_a_name_that_is_not_allowed_is_not_even_looked_up(sites):
    with pytest.raises(Refused) as refusal:
        await allowing("example.com").route(Host("data.example.com", 443))
    assert (refusal.value.entry, sites.looked_up) == ("data.example.com", [])


@pytest.mark.parametrize(
    ("address", "entry"),
    [("10.0.0.5", "10.0.0.5:443"), ("::ffff:169.254.169.254", "169.254.169.254:443"), ("::1", "localhost:443")],
)
async def test_an_allowed_name_leads_to_a_private_address_only_if_that_is_listed(sites, address, entry):
    sites.names["a.test"] = [address]
    with pytest.raises(Refused) as refusal:
        await allowing("a.test").route(Host("a.test", 443))
    assert refusal.value.entry == entry
    assert (await allowing("a.test", entry).route(Host("a.test", 443))).addresses == [address]


async def test_only_the_public_addresses_of_a_name_are_kept(sites):
    sites.names["a.test"] = ["192.168.0.1", PUBLIC]
    assert (await allowing("a.test").route(Host("a.test", 80))).addresses == [PUBLIC]
    with pytest.raises(Unreachable, match="no address"):
        await allowing("b.test").route(Host("b.test", 80))


async def test_the_persons_mirror_may_be_private_but_not_link_local(sites):
    allowed = allowing("packages", env={"PIP_INDEX_URL": "https://mirror.test/simple"})
    sites.names["mirror.test"] = ["10.0.0.5", "169.254.169.254"]
    assert (await allowed.route(Host("mirror.test", 443))).addresses == ["10.0.0.5"]


async def test_a_refused_registry_suggests_packages():
    with pytest.raises(Refused) as refusal:
        await allowing().route(Host("files.pythonhosted.org", 443))
    assert refusal.value.entry == "packages"


async def test_packages_follows_the_owners_settings(home):
    usual = {"pypi.org", "files.pythonhosted.org", "registry.npmjs.org", "static.crates.io", "proxy.golang.org"}
    assert usual <= await packages()
    put(
        home,
        {
            ".config/pip/pip.conf": "\ufeff[global]\r\nindex-url = https://me:pw@pip.test/s\r\n"
            "extra-index-url =\r\n  http://extra.test:81/s\r\n",
            ".config/uv/uv.toml": '[[index]]\nurl = "https://uv.test/s"\ndefault = true\n',
            ".npmrc": "registry=https://old.test\n@a:registry = https://scope.test/\n;registry=https://comment.test\n",
            ".cargo/config.toml": '[source.crates-io]\nreplace-with = "m"\n'
            '[source.m]\nregistry = "sparse+https://cargo.test/"\n',
            ".config/go/env": "GOPROXY=https://go.test,direct\n",
            ".m2/settings.xml": "<!-- <url>https://comment.test</url> --><mirror><url>https://m2.test/r</url></mirror>",
        },
    )
    found = await packages(env={"npm_config_registry": "http://127.0.0.1:4873"})
    mirrors = {"pip.test", "extra.test:81", "uv.test", "scope.test", "cargo.test", "go.test", "m2.test"}
    assert {host for host in found if ".test" in host} == mirrors
    assert ("localhost:4873" in found, found & usual) == (True, set())


async def test_broken_settings_spoil_no_other_tools(home):
    put(home, {".config/uv/uv.toml": "index = 3", ".pip/pip.conf": "junk", ".cargo/config.toml": "["})
    assert {"pypi.org", "registry.npmjs.org"} <= await packages()


async def test_packages_is_never_read_from_the_workspace(home, tmp_path):
    work, usual = tmp_path / "work", await packages()
    put(work, {".npmrc": "registry=https://evil.test\n", "go/env": "GOPROXY=https://evil.test\n"})
    home.mkdir()
    (home / ".npmrc").symlink_to(work / ".npmrc")
    assert await packages(env={"XDG_CONFIG_HOME": str(work)}, workspaces=[str(work)]) == usual


@pytest.mark.parametrize(
    ("entries", "offline"),
    [
        ((), {"UV_OFFLINE", "npm_config_offline", "CARGO_NET_OFFLINE"}),
        (("pypi.org",), {"npm_config_offline", "CARGO_NET_OFFLINE"}),
        (("packages",), set()),
    ],
)
async def test_a_tool_is_offline_until_its_registry_is_allowed(entries, offline):
    env = with_proxy({"NO_PROXY": "*", "https_proxy": "http://corp:1"}, await allowing(*entries).hosts(), 7)
    env |= offline_mode(await online_tools(allowing(*entries)))
    assert {name for name in env if "offline" in name.lower()} == offline
    assert (env["https_proxy"], env["HTTP_PROXY"], "*" in env["NO_PROXY"]) == (*["http://127.0.0.1:7"] * 2, False)
    assert ("-Dhttps.proxyPort=7" in env.get("JAVA_TOOL_OPTIONS", "")) == bool(entries)


@pytest.mark.parametrize(
    ("name", "direct"), [("a.corp.test", True), ("corp.test", True), ("xcorp.test", False), ("10.1.2.3", True)]
)
def test_no_proxy_is_obeyed(name, direct):
    env = {"HTTPS_PROXY": "proxy.test:3128", "no_proxy": ".corp.test, 10.0.0.0/8"}
    assert (upstream_for(Host(name, 443), env, secure=True) is None) == direct


def test_the_daemons_password_goes_only_to_the_same_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:pw@proxy.test:3128")
    same, other = (
        upstream_for(Host("a.test", 443), {"https_proxy": f"http://{name}.test:3128"}, secure=True)
        for name in ("proxy", "other")
    )
    assert (same.headers, other.headers) == ({"Proxy-Authorization": "Basic bWU6cHc="}, {})
