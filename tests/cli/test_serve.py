"""`iron serve` as a process, with the real decoder, and the official client."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from support import decoders
from support.processes import wait_until
from support.serving import TINY, call, client_of, connect, user

import iron.llm

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = user("What is the capital of France? Answer in one sentence.")
ENDLESS = "1, 2, 3, 4, 5, 6, 7, 8,"


@contextmanager
def started(model, *options, **env):
    command = [sys.executable, "-m", "iron", "serve", str(model), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            log = ""
            while not (found := re.search(r"^Serving .* at (http://127\.0\.0\.1:\d+/v1)$", log, re.M)):
                line = process.stderr.readline()
                assert line, log
                log += line
            assert "Warning" not in log
            with client_of(found[1], "sesame") as client:
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("sent", "status", "log"), [(signal.SIGTERM, 0, ""), (signal.SIGINT, 130, "Interrupted.\n")]
)
def test_it_answers_as_the_library_does_and_ends_cleanly(sent, status, log):
    path = decoders.locate(TINY)
    expected = "".join(iron.llm.load(path).generate(user("a"), max_tokens=8))
    with started(path, "--context", "64", IRON_API_KEY="sesame\n") as (process, client):
        (model,) = client.models.list()
        assert (model.id, model.max_model_len) == (path.name, 64)
        answer = client.chat.completions.create(model=str(path), messages=user("a"), max_tokens=8)
        assert answer.choices[0].message.content == expected
        assert call(client, "GET", "/v1/models")[0] == 401
        process.send_signal(sent)
        assert (process.wait(60), process.stderr.read()) == (status, log)


def test_mistakes(iron, monkeypatch):
    assert "--api-key" in iron("serve", "/no/model", "--api-key", "", status=2).stderr
    assert "/no/model" in iron("serve", "/no/model", "--port", 0, status=1).stderr
    monkeypatch.setitem(sys.modules, "iron.serve.server", None)
    assert 'pip install ".[serve]"' in iron("serve", "/no/model", status=1).stderr


def test_a_server_that_others_can_reach_makes_a_key_unless_told_not_to(iron, monkeypatch):
    keys = []
    monkeypatch.setattr("iron.serve.access.is_loopback", lambda _: False)
    monkeypatch.setattr("iron.serve.access.Access.guard", lambda access, _: keys.append(access.key))
    monkeypatch.setattr("iron.serve.server.Server.run", lambda *_: None)
    command = ("serve", decoders.locate(TINY), "--port", 0)
    log = iron(*command).stderr
    assert f"must send this API key: {keys[0]}\n" in log and len(keys[0]) > 32
    assert "API key" not in iron(*command, "--no-api-key").stderr and keys[1] is None
    assert "contradicts" in iron(*command, "--no-api-key", "--api-key", "a", status=2).stderr


def test_an_encoder_is_served_with_its_own_options(iron, monkeypatch):
    monkeypatch.setattr("iron.serve.server.Server.run", lambda *_: None)
    command = ("serve", Path(__file__).parents[1] / "data" / "encoders" / "bert-cls", "--port", 0)
    assert re.search(r"Weights: int8.*Serving bert-cls", iron(*command).stderr, re.S)
    assert "--kv is not for an embedding model" in iron(*command, "--kv", "fp8", status=2).stderr


def chat(client, messages, stream=False, **fields):
    """The text, the finish reason and the usage."""
    if stream:
        with client.chat.completions.stream(
            model=SMOLLM, messages=messages, stream_options={"include_usage": True}, **fields
        ) as events:
            answer = events.until_done().current_completion_snapshot
    else:
        answer = client.chat.completions.create(model=SMOLLM, messages=messages, **fields)
    return answer.choices[0].message.content, answer.choices[0].finish_reason, answer.usage


def requests_in(client):
    return json.loads(call(client, "GET", "/health")[1])["requests"]


def ticks(process):
    """The CPU time of each thread."""
    stats = {
        int(task.name): (task / "stat").read_text() for task in Path(f"/proc/{process.pid}/task").iterdir()
    }
    return {thread: sum(map(int, stat.rpartition(")")[2].split()[11:13])) for thread, stat in stats.items()}


def resident(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.extensive
class TestSmolLM2:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, smollm):
        # glibc would give each new thread of a pool a heap of a few MB, at a time that no test can foresee.
        with started(SMOLLM, "--api-key", "sesame", "--context", "4096", MALLOC_ARENA_MAX="1") as server:
            yield server

    @pytest.fixture
    def client(self, server):
        return server[1]

    def test_the_documented_call(self, client, capsys):
        page = (Path(__file__).parents[2] / "docs" / "serve.md").read_text()
        (code,) = re.findall(r"```python\n(.*?)```", page, re.S)
        exec(code.replace(":8000", f":{client.base_url.port}").replace("unused", "sesame"), {})
        assert "Paris" in capsys.readouterr().out

    @pytest.mark.parametrize("stream", [False, True])
    def test_answers(self, client, stream, smollm):
        from transformers import AutoTokenizer

        text, reason, usage = chat(client, FRANCE, stream, max_tokens=100)
        assert "Paris" in text and reason == "stop"
        prompt = AutoTokenizer.from_pretrained(smollm).apply_chat_template(FRANCE, add_generation_prompt=True)
        assert usage.prompt_tokens == len(prompt["input_ids"])
        assert chat(client, FRANCE, stream, stop="Paris")[:2] == (text.partition("Paris")[0], "stop")
        parts = user(
            [
                {"type": "text", "text": words}
                for words in ("What is the capital", " of France? Answer in one sentence.")
            ]
        )
        for limit in ("max_tokens", "max_completion_tokens"):
            start, reason, cut = chat(client, parts, stream, **{limit: 3})
            assert text.startswith(start) and (reason, cut.completion_tokens) == ("length", 3)
            assert cut.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
        more = [*FRANCE, {"role": "assistant", "content": text}, *user("What is the capital of Germany?")]
        chat(client, FRANCE, stream, max_tokens=100)
        text, _, second = chat(client, more, stream, max_tokens=20)
        assert "Berlin" in text and second.prompt_tokens_details.cached_tokens == usage.total_tokens - 1

    def test_completions(self, client):
        fields = {"model": SMOLLM, "prompt": ENDLESS, "stop": " 12"}
        assert client.completions.create(**fields).choices[0].text == " 9, 10, 11,"
        chunks = client.completions.create(**fields, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == " 9, 10, 11,"

    def test_a_seed_repeats(self, client):
        story, fields = user("Tell me a story."), {"temperature": 1.2, "max_tokens": 24}
        first, again, other = (chat(client, story, n == 1, seed=n // 2, **fields)[0] for n in range(3))
        assert first == again != other

    def test_refusals(self, client):
        tools = [{"type": "web_search"}]
        for fields in ({"tools": tools}, {"temperature": 3}, {"messages": user("word " * 5000)}):
            with pytest.raises(openai.BadRequestError) as caught:
                chat(client, **{"messages": FRANCE} | fields)
            assert caught.value.param in fields
        with pytest.raises(openai.AuthenticationError):
            chat(client.with_options(api_key="wrong"), FRANCE)
        for header in ({"Host": "a.example"}, {"Origin": "https://a.example"}):
            with pytest.raises(openai.PermissionDeniedError):
                chat(client, FRANCE, extra_headers=header)

    def test_16_callers_get_what_each_would_alone(self, client):
        def ask(n):
            # All part at the same token, since rounding depends on where the cached prefix ends.
            system = {"role": "system", "content": f"{chr(65 + n)} is your name."}
            question = [system, *user(f"My number is {1000 + 531 * n}. Repeat my number.")]
            return chat(client, question, n % 2 == 0, max_tokens=8, temperature=0.5, seed=n)[0]

        alone = list(map(ask, range(16)))
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(ask, range(16))) == alone
        assert len(set(alone)) > 8

    def test_a_caller_who_leaves_stops_a_long_prompt(self, server):
        process, client = server
        idle = sum(ticks(process).values())
        body = {"prompt": list(range(100, 4100)), "max_tokens": 1}
        with connect(client) as leaver:
            leaver.request("POST", "/v1/completions", json.dumps(body), {"Authorization": "Bearer sesame"})
            wait_until(lambda: sum(ticks(process).values()) > idle + 10)
        wait_until(lambda: requests_in(client) == 0)
        after = client.completions.create(model=SMOLLM, prompt=body["prompt"][:1025], max_tokens=1)
        assert 0 < after.usage.prompt_tokens_details.cached_tokens < 1024

    def test_memory_is_flat_over_500_requests(self, server):
        process, client = server

        def ask(n):
            if n % 10 == 9:
                with pytest.raises(openai.BadRequestError):
                    chat(client, user(f"{n} " * 4096))
            elif n % 10 == 8:
                client.completions.create(model=SMOLLM, prompt=f"{n} {ENDLESS}", stream=True).close()
            else:
                chat(client, user(f"Is {n} {'very ' * (n % 3)}large?"), n % 2 == 0, max_tokens=2)

        # Each size of pass keeps a plan of a few MB. Drafts choose sizes by the clock, so meet all first.
        for tokens in (2, 4, 8, 17, 33, 49, 65):
            client.completions.create(model=SMOLLM, prompt=[tokens + 100] * tokens, max_tokens=2)
        for n in range(100, 170):  # of three digits, so that no later request is larger
            ask(n)
        before = resident(process)
        for n in range(170, 670):
            ask(n)
        growth = resident(process) - before
        print(f"{before / 1e6:.1f} MB grew by {growth / 1e6:.2f} MB")
        assert growth < 4e6
        assert before < 1e9  # A cache takes memory only for the tokens that it holds.

    def test_serving_takes_under_5_percent_of_the_decoders_time(self, server):
        """In CPU time, which other load disturbs little. The event loop is the main thread."""
        process, client = server
        before = ticks(process)
        chunks = list(client.completions.create(model=SMOLLM, prompt=ENDLESS, max_tokens=500, stream=True))
        spent = {thread: total - before.get(thread, 0) for thread, total in ticks(process).items()}
        print(spent)
        assert len(chunks) == 501
        assert spent.pop(process.pid) < 0.05 * max(spent.values())

    def test_sigterm_within_an_answer(self, smollm):
        with started(SMOLLM) as (process, client):
            chunks = client.completions.create(model=SMOLLM, prompt=ENDLESS, max_tokens=8000, stream=True)
            next(chunks)
            process.terminate()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)
            assert (process.wait(30), process.stderr.read()) == (0, "")
