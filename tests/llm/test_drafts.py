"""Drafts save passes, and never change an answer. Nor does anything that the state held before."""

import numpy as np
import pytest
from support import decoders
from support.numpy_decoder import State
from support.serving import TINY, Parrot, tiny_text, user

import iron.llm
from iron.bench.llm.drafts import TASKS
from iron.errors import IronError, NonFiniteError
from iron.llm.drafts import LookupDrafter, PassTimes
from iron.llm.generation import Generator
from iron.llm.passes import cut_passes

WORDS = "0123456789 the quick brown fox jumps over a lazy dog"
IDS = np.random.default_rng(0).integers(10, 400, 40).tolist()


class Costs:
    def __init__(self, row):
        self.row = row

    def relative(self, guesses):
        return 1 + self.row * guesses

    def is_ready(self, guesses):
        return True


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """Otherwise the lengths of drafts would depend on the machine's load."""
    monkeypatch.setattr(PassTimes, "relative", lambda _, guesses: Costs(0.02).relative(guesses))
    monkeypatch.setattr(PassTimes, "is_ready", lambda *_: True)


@pytest.fixture(scope="module")
def model():
    return iron.llm.load(decoders.locate(TINY))


def finished(answer):
    list(answer)
    return answer


def parrot(prompt, state=None, **settings):
    state = state or Parrot()
    state.draft_room = 7
    return finished(tiny_text().generate(state, prompt, **settings))


def test_lookup_proposes_what_followed_the_longest_match():
    drafter = LookupDrafter([1, 2, 3, 4, 5, 9, 3, 6, 7, 1, 2], Costs(0))
    drafter.add(3)
    assert drafter.propose(3) == [4, 5, 9]
    drafter.add(8)
    assert drafter.propose(3) == []
    assert LookupDrafter([1, 2, 1, 2, 1], Costs(0)).propose(5) == [2, 1, 2, 1, 2]


def test_drafts_shorten_when_rows_are_dear_or_guesses_fail():
    copying = [*range(30), *range(10)]
    lengths = [len(LookupDrafter(copying, Costs(row)).propose(7)) for row in (0.01, 0.3, 1)]
    assert lengths[0] == 7 and 0 < lengths[1] < 7 and lengths[2] == 0
    drafter = LookupDrafter([0, 1, 0], Costs(0.02))
    assert drafter.propose(7)
    for token in range(2, 30):
        drafter.add(token)
        drafter.add(0)
    assert not drafter.propose(7)


def test_the_cost_of_a_pass_is_learnt_and_one_slow_pass_is_ignored(monkeypatch):
    monkeypatch.undo()
    times = PassTimes()
    for seconds in (5.0, 0.010):
        times.record(0, seconds)
    times.record(7, 5.0)
    assert times.relative(7) == PassTimes().relative(7)
    for _ in range(9):
        times.record(7, 0.013)
    assert times.relative(5) == times.relative(7) == pytest.approx(1.3)


def test_only_a_sure_draft_is_worth_tracing_a_pass(monkeypatch):
    monkeypatch.undo()
    times, doubtful, sure = PassTimes(), [*range(30), 0, 1, 2], [*range(30), *range(12)]
    assert not LookupDrafter(doubtful, times).propose(7) and LookupDrafter(sure, times).propose(7)
    times.record(1, 5.0)
    assert LookupDrafter(doubtful, times).propose(7) == [3]


@pytest.mark.parametrize("settings", [{}, {"max_tokens": 20}, {"stop": "fox"}, {"logprobs": 2}], ids=str)
def test_copying_takes_few_passes_and_ends_where_it_would(settings):
    state = Parrot()
    plain, drafted = parrot(user(WORDS), draft=None, **settings), parrot(user(WORDS), state, **settings)
    assert (drafted.text, drafted.ids, drafted.logprobs) == (plain.text, plain.ids, plain.logprobs)
    assert plain.passes == len(plain.ids) - 1 > 3 * drafted.passes
    assert state.ids == drafted.prompt + drafted.ids[:-1]


def test_a_guess_that_overflows_does_not_fail_the_answer():
    def logits(ids):
        if 99 in ids[5:]:
            raise NonFiniteError("overflow")
        return np.eye(1, 448, 1 + ids[-1] % 2)

    assert parrot([1, 2, 1, 99, 2], State(logits), max_tokens=6).ids == [1, 2] * 3


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 2, "seed": 5, "frequency_penalty": -1}])
@pytest.mark.parametrize("device", [None, pytest.param("sim", marks=pytest.mark.extensive)])
def test_a_real_models_answer_depends_on_neither_drafts_nor_the_state(model, device, settings):
    if device:
        model = iron.llm.load(decoders.locate(TINY), backend=device)
    settings = settings | {"max_tokens": 20, "logprobs": 1}
    prompt = IDS[:6] * 3
    plain, state = finished(model.generate(prompt, draft=None, **settings)), model.new_state()
    for held in (0, 3, 17):
        state.truncate(0)
        finished(model.generate([*prompt[:held], 5], state=state, max_tokens=2))
        answer = finished(model.generate(prompt, state=state, **settings))
        assert answer.drafted and answer.logprobs == plain.logprobs
    later = [*prompt, *plain.ids, 7]
    again = finished(model.generate(later, state=state, **settings))
    assert again.logprobs == finished(model.generate(later, draft=None, **settings)).logprobs
    assert again.cached_tokens == (len(later) - 2 if model.backend == "cpu" else len(prompt) - 1)


def test_up_to_eight_tokens_get_the_logits_that_they_would_alone(model):
    state = model.new_state()
    state.feed(IDS[:2])
    alone = [state.feed([token]) for token in IDS[2:10]]
    for count in (2, 3, 8):
        state.truncate(2)
        np.testing.assert_array_equal(state.feed_all(IDS[2 : 2 + count]), alone[:count])


def test_a_model_can_draft(model):
    plain = finished(model.generate(IDS[:5], draft=None, max_tokens=12))
    answer = finished(model.generate(IDS[:5], draft=model, max_tokens=12))
    assert answer.ids == plain.ids and answer.accepted == answer.drafted > 0


def test_a_draft_with_another_vocabulary_is_refused(model):
    class Other:
        text = Generator(iron.load_weights(decoders.locate("gemma3-iq4_nl")), 448)

    with pytest.raises(IronError, match="same vocabulary"):
        model.generate("a", draft=Other())
    with pytest.raises(IronError, match='must be "lookup"'):
        model.generate("a", draft="look")


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("feed", ["last", "all", "prompt"])
def test_passes_hold_every_token_and_end_with_logits(model, device, feed):
    for tokens in (*range(1, 70), 257, 1025, 1026, 2100):
        cuts = list(cut_passes(tokens, feed, model.config, device, "npu2"))
        assert sum(cut.tokens for cut in cuts) == tokens and (cuts[-1].has_logits or cuts[-1].is_finished)
        assert not any(cut.is_finished for cut in cuts[:-1])
        assert all(0 < cut.tokens <= cut.rows for cut in cuts)
        if (device, feed) == ("npu", "prompt"):
            assert all(cut.is_block for cut in cuts) and cuts[-1].is_finished
        elif tokens <= 8:
            assert len(cuts) == 1


@pytest.mark.extensive
def test_no_feed_is_modelled_as_slower_than_its_tokens_one_by_one(model):
    one = model.cost(position=8).seconds
    for tokens in (2, 3, 5, 8, 9, 16, 17, 33, 64, 150, 240):
        assert model.cost(tokens, position=8).seconds < tokens * one


@pytest.mark.extensive
def test_a_trained_model_gives_the_same_bits_in_any_pass(smollm):
    model = iron.llm.load(smollm)
    ids, state = model.encode(TASKS["Editing code"]), model.new_state()
    alone = [state.feed([token]) for token in ids]
    for size in (3, 8, len(ids)):
        state.truncate(0)
        together = [state.feed_all(ids[first : first + size]) for first in range(0, len(ids), size)]
        np.testing.assert_array_equal(np.concatenate(together), alone)
