"""A cache whose windows slide gives the bits of one that keeps everything, however it is cut and copied."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import decoders, real_shapes

import iron.llm
from iron.llm import cache
from iron.llm import state as states

IDS = np.random.default_rng(0).integers(10, 400, 900).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "m.gguf"
    return iron.llm.load(decoders.rewrite_gguf("gemma3-iq4_nl", path, {"gemma3.context_length": 1024}))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for backend in states.BLOCKS:
        monkeypatch.setitem(states.BLOCKS, backend, 64)


def whole(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_SPARE", 1024)
        return model.new_state()


def test_sliding_changes_no_bit(model, monkeypatch):
    sliding, plain = model.new_state(), whole(model, monkeypatch)
    for piece in (IDS[:385], *([token] for token in IDS[385:470]), IDS[470:]):
        assert_array_equal(sliding.feed(piece), plain.feed(piece))
    assert sliding.nbytes < 0.6 * plain.nbytes


@pytest.mark.parametrize("by_copy", [False, True])
@pytest.mark.parametrize(("length", "reusable"), [(890, 890), (500, 500), (515, 513), (129, 0)])
def test_a_cut_keeps_its_tokens_and_goes_on_from_a_snapshot(model, monkeypatch, by_copy, length, reusable):
    state, plain = model.new_state(), whole(model, monkeypatch)
    state.feed_prompt(IDS[:513])
    state.feed(IDS[513:])
    if by_copy:
        state = state.copy(length)
    else:
        state.truncate(length)
    assert (state.ids, state.reusable) == (IDS[:length], reusable)
    expected = plain.feed([*IDS[:length], 5])
    np.testing.assert_allclose(state.feed([5]), expected, atol=0.3)


def test_snapshots_stay_within_their_memory(model, monkeypatch):
    state = model.new_state()
    state.feed(IDS[:1])
    empty = state.nbytes
    monkeypatch.setattr(cache, "SNAPSHOT_BYTES", empty // 2)
    for start in range(1, 845, 65):
        state.feed_prompt(IDS[start : start + 65])
        assert empty < state.nbytes <= 1.5 * empty


def test_an_interrupted_slide_loses_no_token(model, monkeypatch):
    def interrupt(*_):
        patch.undo()
        raise KeyboardInterrupt

    state = model.new_state()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache._Rows, "restore", interrupt)
        state.feed(IDS[:577])
    assert 0 < len(state.ids) < 577 and state.reusable == 0
    assert_array_equal(state.feed(IDS[len(state.ids) : 577]), model.new_state().feed(IDS[:577]))


def test_gemmas_cache_is_mostly_its_global_layers(tmp_path):
    model = iron.llm.outline(real_shapes.shaped("Gemma 3 1B", tmp_path / "m.gguf"))
    one_layer = 8192 * 2 * 256 * 2
    assert one_layer < model.cache_nbytes(8192) < 1.15 * one_layer
