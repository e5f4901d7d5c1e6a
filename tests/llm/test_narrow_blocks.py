"""A short prompt runs on one image, and gives the bits that it would on two."""

import pytest
from support import decoders
from support.numerics import assert_identical
from support.real_shapes import shaped

import iron.llm


@pytest.mark.extensive
def test_a_short_prompt_switches_images_twice_and_a_long_one_in_each_layer(tmp_path, target):
    path = shaped("Llama 3.2 1B", tmp_path / "model.gguf", layers=4)
    model = iron.llm.load(path, kv="fp8", backend="cpu", target=target)  # It takes no block floats.
    images = {design.image for design in model.designs()}
    longest = 8 if target == "npu2" else 34  # On npu1 each unit is then worth an image.
    for tokens, position, switches in [(48, 0, 2), (48, 8000, 8), (1024, 0, longest)]:
        passes = list(model._npu_passes(tokens, position, "prompt"))
        block, last = (each.program.cost(*each.inputs) for each in passes)
        assert (block + last).image_switches == switches
        assert {design.image for design in passes[0].program.designs(*passes[0].inputs)} <= images


@pytest.mark.extensive
def test_both_kinds_of_block_leave_the_same_cache(target):
    logits = []
    model = iron.llm.load(decoders.locate(decoders.GGUFS[0]), kv="fp8", backend="sim", target=target)
    for narrow in (False, True):
        state = model.new_state()
        for forward in state.passes(list(range(20)), 0, "prompt", narrow):
            assert (forward.program is state.decoder.narrow_prefill) == (narrow and forward.is_block)
            result = forward.program(*forward.inputs)
            state._cache.advance(len(forward.ids))
        logits.append(result.numpy().copy())
    assert_identical(*logits)


@pytest.mark.extensive
@pytest.mark.parametrize("layer_type", ["Q4_0", None], ids=["Q4_0", "Q4_K_M"])
def test_in_block_floats_any_prompt_switches_images_twice(tmp_path, layer_type):
    model = iron.llm.outline(
        shaped("Llama 3.2 1B", tmp_path / "model.gguf", 4, 1024, layer_type), target="npu2"
    )
    assert [model.cost(*each).image_switches for each in [(48, 0), (48, 8000), (3000, 0)]] == [2, 2, 2]
