import pytest

from fleetd.protocol.toolchain import toolchain_env, without_secrets


def test_only_known_toolchain_variables_are_kept():
    wanted = {"PATH": "/bin", "LC_ALL": "C", "VIRTUAL_ENV": "/v", "GOPRIVATE": "a.example", "no_proxy": "localhost"}
    others = {"ANTHROPIC_API_KEY": "k", "CARGO_REGISTRY_TOKEN": "t", "UV_INDEX_X_PASSWORD": "p", "DATABASE_URL": "d"}
    assert toolchain_env(wanted | others) == wanted


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("PIP_INDEX_URL", "https://me:pw@host/simple", "https://host/simple"),
        ("PIP_INDEX_URL", "https://me@mail.example:p/w,x@host/simple", "https://host/simple"),
        ("PIP_EXTRA_INDEX_URL", "https://t@a/x?token=1 https://u:p@b/y", "https://a/x https://b/y"),
        ("GOPROXY", "https://u:p@a,https://b|direct", "https://a,https://b|direct"),
        ("https_proxy", "me:pw@proxy:3128", "proxy:3128"),
        ("npm_config_registry", "https://host/@scope/", "https://host/@scope/"),
        ("PATH", "/opt/node@20/bin", "/opt/node@20/bin"),
    ],
)
def test_a_url_loses_its_credentials(name, given, kept):
    assert toolchain_env({name: given}) == {name: kept}


def test_variables_that_the_owner_chose_stay_unless_they_name_a_secret():
    assert without_secrets({"MODE": "test", "MONKEY": "1", "MY_KEY": "k", "GH_TOKEN": "t"}) == {
        "MODE": "test",
        "MONKEY": "1",
    }
