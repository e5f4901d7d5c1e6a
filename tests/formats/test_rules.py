"""Per-layer rules: their cost, and names that differ from the stored ones."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import settings as budget
from hypothesis import strategies as st
from support.checkpoints import (
    compressed_group,
    compressed_settings,
    gptq_layer,
    gptq_settings,
    packed_layer,
    write_checkpoint,
)

from iron import load_weights
from iron.checkpoints import patterns
from iron.checkpoints.patterns import first_matches
from iron.checkpoints.settings import Settings
from iron.errors import CheckpointError

CONFIG = Settings({}, Path("config.json"))
NAMES = ["a", "ab", "a.b", "a.1.b", "b.11.a", "abb.a", "1", "a_b.1", "B.a"]
PIECES = [*"ab1._*+?|()^$", r"\.", r"\d", r"\x61", "[ab]", "[^.]", "{0}", "{,2}", "(?:", "(?!", ".*"]
RULES = {
    "dynamic": lambda rule, **values: gptq_settings(dynamic={f"+:{rule}": values}),
    "extra_config": lambda rule, **values: gptq_settings(
        quant_method="auto-round", extra_config={rule: values}
    ),
}


@budget(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.booleans())
@example(r"(?i)b\.A", False)
@example(r"a\.?b", False)
@example(r".*(b|x)\.\d+.a$", False)
@example(r"(b|a)\.1\.b|abb", True)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_patterns_match_as_in_re(pattern, anywhere):
    try:
        compiled = re.compile(pattern)
    except re.error:
        with pytest.raises(CheckpointError, match="not a valid regular expression"):
            first_matches(CONFIG, [pattern], NAMES)
        return
    expected = filter(compiled.search if anywhere else compiled.match, NAMES)
    assert first_matches(CONFIG, [pattern, ""], NAMES, anywhere) == dict.fromkeys(NAMES, 1) | dict.fromkeys(
        expected, 0
    )


def test_thousands_of_rules_are_cheap():
    names = [f"model.layers.{i}.mlp.experts.{j}.up_proj" for i in range(48) for j in range(128)]
    start = time.thread_time()
    found = first_matches(
        CONFIG, [".*" + re.escape(name.removeprefix("model.")) + "$" for name in names], names
    )
    assert time.thread_time() - start < 5
    assert found == {name: index for index, name in enumerate(names)}


@pytest.mark.parametrize("rule", [r"(.|..|...)+(?<!x)\d\d", "(.{1000}){1000}"])
@pytest.mark.parametrize("kind", [*RULES, "ignore"])
def test_a_pattern_without_end_is_refused(kind, rule, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "_ONE_MATCH_SECONDS", 0.05)
    settings = RULES[kind](rule) if kind in RULES else compressed_settings(ignore=[f"re:{rule}"])
    layer = (gptq_layer if kind in RULES else packed_layer)()[0]
    with pytest.raises(CheckpointError, match=r"config\.json: .*(too long|repeats)"):
        load_weights(write_checkpoint(tmp_path, {"model.layers.self_attn." * 4 + "q": layer}, settings))


def test_many_slow_matches_share_one_limit(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_PATTERN_SECONDS", 0.01)
    with pytest.raises(CheckpointError, match="too long"):
        first_matches(CONFIG, [r".*\d\d"] * 1000, [f"a{i}" for i in range(10)])


RENAMED = [
    ("language_model.model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj"),
    ("model.layers.0.block_sparse_moe.experts.0.w1", "model.layers.0.mlp.experts.0.gate_proj"),
    ("h.0.attn.c_attn", "transformer.h.0.attn.c_attn"),
]


@pytest.mark.parametrize(("stored", "named"), RENAMED)
@pytest.mark.parametrize("kind", RULES)
def test_gptq_rules_under_other_names(kind, stored, named, tmp_path):
    (plain, plain_values), (special, values) = gptq_layer(), gptq_layer(bits=8, group_size=64)
    settings = RULES[kind](named, bits=8, group_size=64)
    checkpoint = load_weights(write_checkpoint(tmp_path, {"other": plain, stored: special}, settings))
    assert np.array_equal(checkpoint[stored].dequantize(), values)
    assert np.array_equal(checkpoint["other"].dequantize(), plain_values)


@pytest.mark.parametrize(("stored", "named"), RENAMED)
@pytest.mark.parametrize("rest", ["Linear", "model.other"])
@pytest.mark.parametrize(("bits", "sym"), [(8, True), (4, False)])
def test_compressed_targets_under_other_names(stored, named, rest, bits, sym, tmp_path):
    (plain, plain_values), (special, values) = packed_layer(), packed_layer(bits=bits, sym=sym)
    groups = compressed_group([rest]), compressed_group([f"re:{named}$"], num_bits=bits, symmetric=sym)
    layers = {"other": plain, stored: special}
    checkpoint = load_weights(write_checkpoint(tmp_path, layers, compressed_settings(*groups)))
    assert np.array_equal(checkpoint[stored].dequantize(), values)
    assert np.array_equal(checkpoint["other"].dequantize(), plain_values)


def test_stray_rules_that_disagree_decide_nothing(tmp_path):
    groups = compressed_group(["a"], group_size=32), compressed_group(["b"], group_size=48)
    with pytest.raises(CheckpointError, match="no group in"):
        load_weights(write_checkpoint(tmp_path, {"c": packed_layer()[0]}, compressed_settings(*groups)))
