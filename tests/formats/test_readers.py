"""Each method's settings and tensors, as its writers really save them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import golden
from support.checkpoints import (
    awq_layer,
    awq_settings,
    compressed_group,
    compressed_settings,
    fp8_layer,
    gptq_layer,
    gptq_settings,
    packed_layer,
    write_checkpoint,
)

from iron.checkpoints import load_weights
from iron.errors import CheckpointError, IronWarning

pytestmark = pytest.mark.filterwarnings("error")
DENSE = {"weight": np.ones((4, 4), np.float16)}
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}


@pytest.fixture
def check(tmp_path):
    """Writes `(tensors, dense)` layers, and checks that exactly those come back."""

    def run(settings, **layers):
        stored = {f"model.{name}": tensors for name, (tensors, _) in layers.items()}
        weights = load_weights(write_checkpoint(tmp_path, stored | {"lm_head": DENSE}, settings))
        assert set(weights) == set(stored)
        for name, (_, dense) in layers.items():
            assert_array_equal(weights[f"model.{name}"].dequantize(), dense)
        return weights

    return run


def changed(layer, **parts):
    return {name: array for name, array in (layer[0] | parts).items() if array is not None}, layer[1]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_ragged_gptq(check, bits, label):
    layer = gptq_layer(13, 75, bits=bits, v2=label == "gptq_v2", act_order=True)
    check(gptq_settings(bits=bits, checkpoint_format=label, desc_act=True), a=layer)


@pytest.mark.parametrize("word_bits", [8, 16, 64])
def test_gptq_pack_dtypes(check, word_bits):
    check(gptq_settings(pack_dtype=f"int{word_bits}"), a=gptq_layer(word_bits=word_bits))


def test_gptq_without_g_idx_and_with_a_bias(check):
    weights = check(gptq_settings(), a=changed(gptq_layer(), g_idx=None, bias=np.ones(32, np.float16)))
    assert weights.dense_names == ("lm_head.weight", "model.a.bias")


def test_the_first_dynamic_rule_decides(check):
    rules = {r"+:.*\.Up$": {"bits": 8, "group_size": 16}, "-:lm_head": {}, r".*\.(Up|b)": {"bits": 2}}
    layers = {"Up": gptq_layer(bits=8, group_size=16), "b": gptq_layer(bits=2), "c": gptq_layer()}
    check(gptq_settings(dynamic=rules), **layers)


@pytest.mark.parametrize(("v2", "label"), [(True, "gptq"), (False, "gptq_v2")])
def test_symmetric_zeros_of_the_other_version(check, v2, label):
    with pytest.warns(IronWarning, match=r"layer model\.a: .*for a zero point of 8"):
        check(gptq_settings(sym=True, checkpoint_format=label), a=gptq_layer(sym=True, v2=v2))


def test_stored_zeros_beat_a_wrong_sym(check):
    with pytest.warns(IronWarning, match=r"layer model\.a: .*reading the stored ones"):
        check(gptq_settings(sym=True), a=gptq_layer())


def test_wrapped_zeros_warn_unless_gptqmodel_wrote_them(check):
    v = golden.vectors("gptq_zero_wrap")
    layer = (
        {"qweight": v["qweight"], "scales": v["scales"], "qzeros": v["gptqmodel.qzeros_v1"]},
        v["true_weight"],
    )
    check(gptq_settings(meta={"quantizer": ["gptqmodel:2.0"]}), a=layer)
    with pytest.warns(IronWarning, match=r"layer model\.a: .*all ones.*as GPTQModel does"):
        check(gptq_settings(), a=layer)


def test_a_g_idx_never_filled_in(check):
    with pytest.warns(IronWarning, match="groups in order"):
        check(gptq_settings(), a=changed(gptq_layer(), g_idx=np.zeros(64, np.int32)))
    check(compressed_settings(), a=changed(packed_layer(), weight_g_idx=np.full(64, -1, np.int32)))


def test_scales_that_are_not_finite_warn(check):
    tensors, dense = fp8_layer()
    tensors["weight_scale_inv"][0, 0] = dense[:16, :16] = np.nan
    with pytest.warns(IronWarning, match=r"layer model\.a: some scales are NaN"):
        check(FP8, a=(tensors, dense))


def test_ragged_awq(check):
    check(awq_settings(version="GEMM", modules_to_not_convert=["lm_head"]), a=awq_layer(13, 75))


@pytest.mark.parametrize(
    ("settings", "layer"),
    [
        ({"packing_format": "auto_round:auto_gptq"}, gptq_layer()),
        ({"packing_format": "auto_round"}, gptq_layer(v2=True)),
        ({"packing_format": "auto_round:gptqmodel"}, gptq_layer(v2=True)),
        ({"packing_format": "auto_round:auto_awq"}, awq_layer()),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, gptq_layer()),
    ],
)
def test_autoround_packings(check, settings, layer):
    check(AUTOROUND | settings, a=changed(layer, g_idx=None))


def test_autoround_extra_config(check):
    extra = {r".*\.[ab]": {"bits": 2}, "model.a": {"bits": 8, "group_size": -1}, "lm_head": {"bits": 16}}
    layers = {"a": gptq_layer(bits=8, group_size=-1), "b": gptq_layer(bits=2), "c": gptq_layer()}
    check(AUTOROUND | {"extra_config": extra}, **layers)


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("sym", [True, False])
def test_ragged_pack_quantized(check, bits, sym):
    group = compressed_group(num_bits=bits, symmetric=sym, actorder="group")
    check(compressed_settings(group), a=packed_layer(13, 75, bits=bits, sym=sym, act_order=True))


def test_int8_with_zero_points(check):
    codes, zeros = np.int8([[-128, 127], [5, 6]]), np.int8([[127], [-128]])
    tensors = {"weight": codes, "weight_scale": np.float16([[2], [3]]), "weight_zero_point": zeros}
    group = compressed_group(num_bits=8, symmetric=False, strategy="channel", group_size=None)
    check(compressed_settings(group, format="int-quantized"), a=(tensors, [[-510, 0], [399, 402]]))


def test_mixed_precision_takes_the_most_specific_target(check):
    fp8 = compressed_group(["model.a"], num_bits=8, type="float", strategy="block", block_structure="16x16")
    groups = (
        compressed_group(),
        compressed_group([r"re:.*\.[ab]$"], num_bits=8),
        fp8 | {"format": "naive-quantized"},
    )
    layers = {
        "a": fp8_layer(20, 28, scale_name="weight_scale"),
        "b": packed_layer(bits=8),
        "c": packed_layer(),
    }
    check(compressed_settings(*groups, format="mixed-precision", ignore=["lm_head"]), **layers)


def test_fp8_blocks_come_from_the_settings(check):
    check(FP8 | {"weight_block_size": [128, 128]}, a=fp8_layer(160, 224, block=(128, 128)))


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv"])
def test_fp8_per_tensor(check, part):
    tensors, dense = fp8_layer(block=(32, 64), scale_name=part)
    layer = changed((tensors, dense), **{part: tensors[part].reshape(())}, input_scale=np.float32([1]))
    weights = check({"quant_method": "fp8", "activation_scheme": "static"}, a=layer)
    assert weights.dense_names == ("lm_head.weight",) and weights.activation_scheme == "static fp8"


def test_fbgemm_fp8_per_channel(check):
    check({"quant_method": "fbgemm_fp8"}, a=fp8_layer(block=(1, 64), scale_name="weight_scale"))


def test_fp8_with_power_of_two_scales(check):
    codes = fp8_layer(16, 16)[0]["weight"]
    tensors = {"weight": codes, "weight_scale_inv": np.uint8([[120]]).view(ml_dtypes.float8_e8m0fnu)}
    check(FP8 | {"scale_fmt": "ue8m0"}, a=(tensors, codes.astype(np.float64) / 128))


def test_gpt_oss_experts_stay_as_stored(tmp_path):
    v = golden.vectors("gpt_oss_mxfp4")
    layers = {"mlp.experts": {"down_proj_blocks": v["blocks"], "down_proj_scales": v["scales"]}}
    weights = load_weights(write_checkpoint(tmp_path, layers, {"quant_method": "mxfp4"}))
    assert len(weights) == 0
    assert_array_equal(weights.tensor("mlp.experts.down_proj_blocks"), v["blocks"])


def test_fp8_expert_stacks_warn(tmp_path):
    layers = {"a": fp8_layer()[0], "experts": {"down_proj": np.zeros((2, 4, 4), ml_dtypes.float8_e4m3fn)}}
    with pytest.warns(IronWarning, match=r"experts\.down_proj.*without their scales"):
        load_weights(write_checkpoint(tmp_path, layers, FP8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported; we read gptq, awq"),
        ({"load_in_4bit": True}, "'bitsandbytes' is not supported"),
        ({"group_size": 32}, "quant_method is missing"),
        (gptq_settings(checkpoint_format="marlin"), "'marlin' is not supported"),
        (gptq_settings(format="bitblas"), "'bitblas' is not supported"),
        (gptq_settings(is_marlin_format=True), "marlin layout is not supported"),
        (gptq_settings(bits="four"), "bits must be an integer, but is 'four'"),
        (gptq_settings(group_size=None), "group_size must be an integer, but is missing"),
        (gptq_settings(dynamic={"(": {}}), "not a valid regular expression"),
        (awq_settings(version="gemv"), "'gemv' is not supported"),
        (awq_settings(backend="llm-awq"), "llm-awq layout is not supported"),
        (AUTOROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor' is not supported"),
        (compressed_settings(format="nvfp4-pack-quantized"), "'nvfp4-pack-quantized' is not supported"),
        (compressed_settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparse format"),
        (compressed_settings(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "rotated"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2' is not supported"),
    ],
)
def test_unsupported_settings(check, settings, message):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        check(settings, a=gptq_layer())


@pytest.mark.parametrize(
    ("settings", "layer", "message"),
    [
        (None, gptq_layer(), "there is no quantization_config"),
        (gptq_settings(bits=8), gptq_layer(), "qweight must have shape"),
        (gptq_settings(bits=6), gptq_layer(), "bits must be 2, 3, 4 or 8"),
        (gptq_settings(group_size=64), gptq_layer(), "scales must have shape"),
        (gptq_settings(), awq_layer(), "scales must have shape"),
        (gptq_settings(), packed_layer(), "not a whole layer of the format"),
        (gptq_settings(), changed(gptq_layer(), scales=None), "scales is missing"),
        (gptq_settings(), changed(gptq_layer(), qweight=None), "qweight is missing"),
        (gptq_settings(), changed(gptq_layer(), pre_scale=np.ones(64)), "pre_scale, which is no part"),
        (gptq_settings(), changed(gptq_layer(), g_idx=np.full(64, 9, np.int32)), r"g_idx\[0\] is 9"),
        (gptq_settings(desc_act=True), changed(gptq_layer(), g_idx=None), "g_idx.* is missing"),
        (gptq_settings(dynamic={"-:model": {}}), gptq_layer(), "leaves it unquantized"),
        (awq_settings(), gptq_layer(), "g_idx, which is no part"),
        (awq_settings(bits=8), awq_layer(), "bits must be 4"),
        (AUTOROUND | {"data_type": "mx_fp"}, gptq_layer(), "'mx_fp' is not supported"),
        (compressed_settings(), packed_layer(bits=8), "weight_packed must have shape"),
        (compressed_settings(), packed_layer(sym=False), "say symmetric"),
        (compressed_settings(ignore=["re:model"]), packed_layer(), "leaves it unquantized"),
        (compressed_settings(format="float-quantized"), packed_layer(), "hold int4, but the format"),
        (
            compressed_settings(compressed_group(symmetric=False)),
            packed_layer(),
            "weight_zero_point is missing",
        ),
        (compressed_settings(compressed_group(actorder="group")), packed_layer(), "weight_g_idx is missing"),
        (compressed_settings(compressed_group(strategy="channel")), packed_layer(), "no group or block size"),
        (
            compressed_settings(),
            changed(packed_layer(), weight_shape=np.array([32, 1 << 60])),
            "most we take",
        ),
        (compressed_settings(), changed(packed_layer(), weight_packed=None, **DENSE), "saved uncompressed"),
        (FP8, changed(fp8_layer(), weight_scale_inv=None), "a weight of float8_e4m3fn"),
        (FP8, fp8_layer(block=(8, 8)), r"weight_scale_inv must have shape \[2, 4\]"),
        ({"quant_method": "fp8"}, fp8_layer(), "no weight_block_size"),
    ],
)
def test_contradictions_name_the_file_and_the_layer(check, settings, layer, message):
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: layer model\.a: .*{message}"):
        check(settings, a=layer)


def test_settings_without_quantized_layers(check):
    with pytest.raises(CheckpointError, match="none of its layers is stored quantized"):
        check(gptq_settings())
    assert check(None).dense_names == ("lm_head.weight",)


@pytest.mark.parametrize("spelling", ["E4M3", "float8_e4m3fn", "fp8_e4m3"])
def test_fp8_format_spellings(check, spelling):
    check(FP8 | {"fmt": spelling}, a=fp8_layer())
