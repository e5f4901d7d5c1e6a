"""The key, the Host and the Origin, and the socket."""

import json

import openai
import pytest
from starlette.datastructures import Headers
from support.serving import Parrot, call, connect, serving

from iron import IronError
from iron.serve.access import Access, checked_origin, needed_key
from iron.serve.errors import ApiError
from iron.serve.server import listen

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def client():
    with serving(Parrot(), key="sesame") as client:
        yield client


def test_the_key(client):
    assert client.completions.create(model="tiny", prompt="1", max_tokens=1).choices[0].text == "2"
    with pytest.raises(openai.AuthenticationError) as caught:
        client.with_options(api_key="sesam").completions.create(model="tiny", prompt="1")
    assert caught.value.code == "invalid_api_key"
    assert call(client, "GET", "/v1/models")[0] == 401
    for wrong in ("", "Bearer", "sesame", "Basic sesame", "Bearer sésame"):
        assert call(client, "GET", "/v1/models", Authorization=wrong)[0] == 401
    assert call(client, "GET", "/health")[0] == 200


@pytest.mark.parametrize("name", ["localhost", "LocalHost:8000", "127.0.0.1:1", "[::1]:8000"])
def test_local_names_pass(client, name):
    assert call(client, "GET", "/v1/models", Host=name, Origin=f"http://{name}", **KEY)[0] == 200


@pytest.mark.parametrize("header", ["Host", "Origin"])
@pytest.mark.parametrize(
    "name",
    ["a.example", "localhost.a.example", "127.0.0.1.a.example:80", "localhost@a.example", "null", "[::"],
)
def test_foreign_names_are_refused(client, header, name):
    value = f"https://{name}" if header == "Origin" and name != "null" else name
    status, body = call(client, "POST", "/v1/completions", '{"prompt": "1"}', **{header: value}, **KEY)
    assert status == 403 and header in json.loads(body)["error"]["message"]


def test_which_names_an_address_takes():
    headers = Headers({"Host": "laptop:8000"})
    Access("laptop", "127.0.1.1").check("/health", headers)
    Access("0.0.0.0", "0.0.0.0").check("/health", headers)
    with pytest.raises(ApiError, match="Host"):
        Access("localhost", "::1").check("/health", headers)


@pytest.mark.parametrize(
    ("address", "wide"),
    [
        ("127.0.0.1", False),
        ("127.0.1.1", False),
        ("::1", False),
        ("0.0.0.0", True),
        ("::", True),
        ("192.0.2.1", True),
    ],
)
def test_a_wider_address_gets_a_key_of_its_own(address, wide):
    first, second = needed_key(address), needed_key(address)
    assert (len(first) > 32 and first != second) if wide else first is None


def test_an_allowed_origin_may_call_and_no_other():
    origin = checked_origin("App://Desktop/")
    with serving(Parrot(), key="sesame", origins=(origin,)) as client, connect(client) as browser:
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for method, headers in (("OPTIONS", asks), ("GET", KEY)):
            browser.request(method, "/v1/models", headers={"Origin": "app://desktop", **headers})
            response = browser.getresponse()
            assert response.read() and response.status == 200
            assert response.headers["Access-Control-Allow-Origin"] == "app://desktop"
        assert call(client, "GET", "/v1/models", Origin="app://desktop")[0] == 401
        assert call(client, "GET", "/v1/models", Origin="app://other", **KEY)[0] == 403
    for wrong in ("*", "example.com", "https://example.com/page"):
        with pytest.raises(IronError, match="--allow-origin"):
            checked_origin(wrong)


def test_a_port_in_use():
    with listen("127.0.0.1", 0) as taken, pytest.raises(IronError, match=r"--port \d+: .*in use"):
        listen("127.0.0.1", taken.getsockname()[1])
