"""The server on the stand-in laptop."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import decoders
from support.fake_pyxrt import CONTEXTS
from support.processes import wait_until
from support.serving import call, serving

import iron.llm
from iron.serve.service import TextService

pytestmark = pytest.mark.extensive
FIRST, SECOND = list(range(3, 12)), list(range(20, 29))


def complete(client, prompt):
    reply = client.completions.create(model="tiny", prompt=prompt, max_tokens=1, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[0], reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.filterwarnings("ignore::iron.errors.IronWarning")
def test_it_answers_health_during_a_dispatch_and_keeps_conversations_through_faults(chip, monkeypatch):
    model = iron.llm.load(decoders.locate("llama-iq4_xs"), backend="auto", context=64)
    with serving(None, service=TextService(model.text, model, 1 << 30, None)) as client:
        before = [complete(client, prompt)[0] for prompt in (FIRST, SECOND)]

        monkeypatch.setattr("iron.backends.npu.runtime.TIMEOUT_MS", 3000)
        chip.outcomes.append("hang")
        runs = chip.counts["runs"]
        with ThreadPoolExecutor(1) as pool:
            again = pool.submit(complete, client, FIRST)
            wait_until(lambda: chip.counts["runs"] > runs)
            assert call(client, "GET", "/health") == (200, '{"status":"ok","requests":1}')
            assert chip.counts["runs"] == runs + 1
        assert again.result() == (before[0], 8)

        chip.outcomes.append("ERROR")
        chip.foreign_contexts = CONTEXTS["npu2"]
        after = [complete(client, prompt) for prompt in (FIRST, SECOND)]
        assert model.backend == "cpu"
        assert after == [(pytest.approx(logprob, abs=0.2), 8) for logprob in before]
