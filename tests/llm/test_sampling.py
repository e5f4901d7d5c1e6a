"""Sampling, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from support.decoders import edit, rewrite_gguf, text_folder

from iron import IronError, IronWarning, load_weights
from iron.errors import NonFiniteError
from iron.llm.sampling import Sampler, Sampling, model_sampling

LOGITS = np.random.default_rng(0).normal(0, 3, 1300).astype(np.float32)
LOGITS.flags.writeable = False
PROMPT = [*np.argsort(LOGITS)[[-1, -3, 0]].tolist()] * 2
PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5},
        {"temperature": 2.0, "top_k": 7},
        {"temperature": 0.8, "top_k": 5000, "top_p": 0.7},
        {"temperature": 3.0, "top_p": 0.0},
        {"temperature": 1.2, "min_p": 0.1},
        {"repetition_penalty": 1.3, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_draws_follow_transformers_distribution(settings):
    scores = torch.tensor(LOGITS)[None]
    for name, value in settings.items():
        scores = PROCESSORS[name](value)(torch.tensor([PROMPT]), scores)
    wanted = 3000 * scores[0].softmax(0).numpy()
    draws = [Sampler(Sampling(**settings, seed=seed), PROMPT)(LOGITS) for seed in range(3000)]
    counts = np.bincount(draws, minlength=len(LOGITS))
    assert not counts[wanted == 0].any() and counts[wanted > 15].all()
    assert (abs(counts - wanted) <= 4 * np.sqrt(wanted) + 3).all()


def test_the_penalty_reaches_the_answers_own_tokens_and_negative_logits():
    sampler = Sampler(Sampling(repetition_penalty=2), [0])
    assert [sampler(np.float32([-1, -1.2, -1.5, -3])) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize(("window", "expected"), [(-1, 3), (3, 3), (2, 0), (1, 0), (0, 0)])
def test_the_penalty_looks_only_at_its_window(window, expected):
    sampler = Sampler(Sampling(repetition_penalty=2, penalty_last_n=window), [0, 1, 2])
    assert sampler(np.float32([4, 3.5, 3.2, 3])) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0, 1]),
        ({"logit_bias": {0: -100, 2: 8.5}}, [2] * 5),
        ({"suppress_tokens": [0, 99]}, [1] * 5),
    ],
)
def test_openais_penalties_count_the_answer_but_not_the_prompt(settings, expected):
    sampler = Sampler(Sampling(**settings), [0, 0, 0])
    assert [sampler(np.float32([3, 2, -6])) for _ in range(5)] == expected


def test_a_seed_repeats_the_draws():
    def draws(seed):
        sampler = Sampler(Sampling(temperature=2, seed=seed))
        return [sampler(LOGITS) for _ in range(20)]

    assert draws(-1) == draws(-1) != draws(0)
    assert draws(None) != draws(None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"temperature": 1e200, "top_k": 1}, {}])
def test_extreme_settings_take_the_likeliest(settings):
    assert Sampler(Sampling(**settings))(LOGITS * 1e30) == LOGITS.argmax()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_must_be_finite(value, temperature):
    with pytest.raises(NonFiniteError, match="not finite"):
        Sampler(Sampling(temperature=temperature))(np.float32([1, value, 2]))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, np.nan, np.inf, "1", True, 10**400]),
        ("top_k", [-1, 1.5]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [-0.1, 1.1]),
        ("repetition_penalty", [0, np.inf]),
        ("seed", [2**64, 0.5]),
    ],
)
def test_a_value_out_of_range_is_named(name, values):
    for value in values:
        with pytest.raises(IronError, match=f"^{name} must be"):
            Sampling().overridden(**{name: value})


def test_the_models_defaults(tmp_path):
    folder = text_folder("qwen2", tmp_path)
    edit(folder / "generation_config.json", temperature=0.7, top_p=0.8, repetition_penalty=1.1)
    assert model_sampling(load_weights(folder)) == Sampling(1.1, 0, 0, 0.8)
    edit(folder / "generation_config.json", do_sample=True, suppress_tokens=[3], num_beams=2)
    with pytest.warns(IronWarning, match="generation_config.json: num_beams"):
        assert model_sampling(load_weights(folder)) == Sampling(1.1, 0.7, 50, 0.8, suppress_tokens=(3,))
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20, "general.sampling.min_p": 0.25}
    path = rewrite_gguf("phi3-q5_1", tmp_path / "m.gguf", metadata)
    assert model_sampling(load_weights(path)) == Sampling(1, 0.5, 20, 1, 0.25)
    metadata = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": 8}
    path = rewrite_gguf("phi3-q5_1", tmp_path / "m.gguf", metadata)
    assert model_sampling(load_weights(path)) == Sampling(1.5, penalty_last_n=8)


def test_naming_a_cut_turns_a_greedy_default_into_sampling():
    assert Sampling().overridden(top_k=5).temperature == 1
    assert Sampling().overridden(top_k=5, temperature=0).temperature == 0
    assert Sampling().overridden(seed=1, top_k=None).temperature == 0
