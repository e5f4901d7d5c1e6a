"""Callers who wait, leave or send too much, and a model that fails."""

import json
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from support.numpy_decoder import State
from support.processes import wait_until
from support.serving import Parrot, call, connect, serving, slowly, user

from iron.limits import MAX_BODY_BYTES, MAX_REQUESTS
from iron.serve.scheduler import Scheduler

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def idle_client():
    with serving(Parrot()) as client:
        yield client


def say(client, words, stream=False):
    answer = client.chat.completions.create(model="tiny", messages=user(words), stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def wait_for_requests(client, count):
    wait_until(lambda: json.loads(call(client, "GET", "/health")[1])["requests"] == count)


class Gate:
    """Holds the model at its first feed."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, _):
        self.reached.set()
        assert self.opened.wait(60)


def test_16_callers_get_their_own_text():
    gate, secrets = Gate(), [f"the secret of caller {n} is {n * 7919}" for n in range(16)]
    with serving(Parrot(before=gate)) as client, ThreadPoolExecutor(16) as pool:
        answers = [pool.submit(say, client, words, n % 2 == 0) for n, words in enumerate(secrets)]
        wait_for_requests(client, 16)
        gate.opened.set()
        assert [answer.result() for answer in answers] == secrets


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_stops_the_answer(stream, capfd):
    state = Parrot(8192, slowly)
    with serving(state) as client:
        with connect(client) as leaver:
            leaver.request("POST", TEXT, json.dumps({"prompt": "1", "max_tokens": 8000, "stream": stream}))
            if stream:
                assert b'"text": "2"' in leaver.getresponse().readline()
            wait_until(lambda: len(state.fed) > 2)
        assert say(client, "next") == "next"
    assert len(state.fed) < 1000
    assert not capfd.readouterr().err


def test_a_caller_who_leaves_stops_a_long_prompt_and_a_waiting_one_costs_nothing():
    gate = Gate()
    state = Parrot(8192, gate)
    with serving(state) as client:
        with connect(client) as first, connect(client) as second:
            first.request("POST", TEXT, json.dumps({"prompt": [64] * 8000}))
            assert gate.reached.wait(60)
            second.request("POST", TEXT, json.dumps({"prompt": [300] * 10}))
            wait_for_requests(client, 2)
        wait_for_requests(client, 0)
        gate.opened.set()
        assert say(client, "next") == "next"
    fed = [token for ids in state.fed for token in ids]
    assert len(fed) < 300 and 300 not in fed


def test_the_queue_has_a_limit_and_keeps_its_order(monkeypatch):
    ready, run = [], Scheduler.run
    monkeypatch.setattr(Scheduler, "run", lambda *args: ready.append(1) or run(*args))
    gate = Gate()
    state = Parrot(before=gate)
    with serving(state) as client, ExitStack() as stack:
        callers = [stack.enter_context(connect(client)) for _ in range(MAX_REQUESTS)]
        for n, caller in enumerate(callers):
            caller.request("POST", TEXT, json.dumps({"prompt": [n], "max_tokens": 1}))
            wait_until(lambda n=n: len(ready) > n)
            if n == 1:  # a mistake does not wait for the model
                assert call(client, "POST", TEXT, json.dumps({"prompt": [1] * 512}))[0] == 400
        with pytest.raises(openai.RateLimitError, match="64 requests") as caught:
            say(client, "one more")
        assert caught.value.response.headers["Retry-After"] == "1"
        gate.opened.set()
        assert all(caller.getresponse().status == 200 for caller in callers)
        assert state.fed == [[n] for n in range(MAX_REQUESTS)]
        assert say(client, "one more") == "one more"


def test_the_body_has_limits(monkeypatch, capfd):
    body = b'{"prompt": "1"}'.ljust(MAX_BODY_BYTES)
    with serving(Parrot()) as client:
        assert call(client, "POST", TEXT, body)[0] == 200
        assert call(client, "POST", TEXT, iter([body, b" "]))[0] == 413  # in chunks, of no stated length
        assert call(client, "POST", TEXT, **{"Content-Length": str(1 << 40)})[0] == 413
        with pytest.raises(openai.APIStatusError, match="2,097,152 bytes"):
            say(client, "a" * 4 * MAX_BODY_BYTES)
        with connect(client) as leaver:
            leaver.request("POST", TEXT, b"{", {"Content-Length": "9"})
            wait_for_requests(client, 1)
        wait_for_requests(client, 0)
        monkeypatch.setattr("iron.serve.app.MAX_BODY_SECONDS", 0.05)
        assert call(client, "POST", TEXT, b"{", **{"Content-Length": "9"})[0] == 408
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("stream", "feeds"), [(False, 3), (True, 0), (True, 3)])
def test_the_server_outlives_a_failure(stream, feeds, capfd):
    failed = threading.Event()

    def fail(state):
        if len(state.fed) == feeds and not failed.is_set():
            failed.set()
            raise RuntimeError("a private detail")

    with serving(Parrot(before=fail)) as client:
        with pytest.raises(openai.APIError, match="RuntimeError") as caught:
            say(client, "count", stream)
        assert isinstance(caught.value, openai.InternalServerError) == (not stream or feeds == 0)
        assert caught.value.type == "server_error" and "private" not in caught.value.message
        after = client.chat.completions.create(model="tiny", messages=user("count"), max_tokens=2)
        assert after.choices[0].message.content == "01"
    assert "a private detail" in capfd.readouterr().err


def test_logits_that_are_not_finite():
    broken = State(lambda _: np.full((1, 448), np.nan))
    with serving(broken) as client, pytest.raises(openai.InternalServerError, match="not finite"):
        say(client, "a")


def test_the_end_of_the_server_fails_every_request(capfd):
    with ExitStack() as stack:
        with serving(Parrot(8192, slowly)) as client:
            streamed, waiting, sending = (stack.enter_context(connect(client)) for _ in range(3))
            streamed.request("POST", TEXT, json.dumps({"prompt": "1", "max_tokens": 8000, "stream": True}))
            events = streamed.getresponse()
            waiting.request("POST", TEXT, json.dumps({"prompt": "1"}))
            sending.request("POST", TEXT, b"{", {"Content-Length": "9"})
            wait_for_requests(client, 3)
        assert b"shutting down" in events.read().splitlines()[-2]
        assert (waiting.getresponse().status, sending.getresponse().status) == (503, 503)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{}] * 400_000}),
        ("/v1/chat/completions", {"messages": user([0] * 600_000)}),
        ("/v1/chat/completions", {"messages": user("a b " * 500_000)}),
        ("/v1/chat/completions", {"messages": user("a"), "tools": [{}] * 400_000}),
        ("/v1/responses", {"input": [0] * 600_000}),
        (TEXT, {"prompt": "a", "stop": [0] * 600_000}),
        (TEXT, {"prompt": "a"} | dict.fromkeys(map(str, range(100_000)), 0)),
    ],
    ids=["messages", "parts", "text", "tools", "items", "stops", "keys"],
)
def test_a_large_bad_body_is_refused_cheaply(idle_client, path, body):
    sent, start = json.dumps(body), time.process_time()
    assert call(idle_client, "POST", path, sent)[0] == 400
    assert time.process_time() - start < 2


@pytest.mark.extensive
def test_a_million_mistakes_take_little_memory(idle_client):
    body = json.dumps({"messages": [0] * 600_000})
    tracemalloc.start()
    try:
        assert call(idle_client, "POST", "/v1/chat/completions", body)[0] == 400
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_javas_offer_to_upgrade_is_passed_over(idle_client):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    status, body = call(idle_client, "POST", TEXT, '{"prompt": "1", "max_tokens": 1}', **headers)
    assert (status, json.loads(body)["choices"][0]["text"]) == (200, "2")


def test_stalled_uploads_lock_nobody_out():
    with serving(Parrot()) as client, ExitStack() as stack:
        for _ in range(MAX_REQUESTS):
            stack.enter_context(connect(client)).request("POST", TEXT, b"{", {"Content-Length": "9"})
        wait_for_requests(client, MAX_REQUESTS)
        assert say(client, "next") == "next"


@pytest.mark.parametrize(("limit", "value"), [("MAX_IDLE_SECONDS", 0.1), ("MAX_CONNECTIONS", 1)])
def test_a_silent_connection_is_dropped(limit, value, monkeypatch):
    monkeypatch.setattr("iron.serve.server.MAX_IDLE_SECONDS", 600)
    monkeypatch.setattr(f"iron.serve.server.{limit}", value)
    with serving(Parrot()) as client, connect(client) as silent, connect(client) as later:
        silent.connect()
        later.connect()
        assert silent.sock.recv(1) == b""


def test_a_stream_that_nobody_reads_is_dropped(monkeypatch, capfd):
    monkeypatch.setattr("iron.serve.server.MAX_IDLE_SECONDS", 0.5)
    body = {"prompt": "1", "max_tokens": 500, "n": 128, "logprobs": 20, "stream": True}
    state = Parrot()
    with serving(state, send_buffer=4096) as client, connect(client) as deaf:
        deaf.request("POST", TEXT, json.dumps(body))
        wait_until(lambda: state.fed)
        wait_for_requests(client, 0)
    assert len(state.fed) < 500 * 128 and not capfd.readouterr().err
