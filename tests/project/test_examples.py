"""Runs the manual's fragments, given the names that their pages take for granted."""

import numpy as np
import pytest
from support import decoders, golden
from support.manual import run, snippets
from support.serving import Parrot, serving

import iron
from iron import operators

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_attention():
    names = run("\n".join(snippets("docs/attention.md")))
    assert np.array_equal(names["y"], names["x"])
    values = normal(1, 8, 64).astype("bfloat16")
    names["v_cache"][:1] = values
    assert np.array_equal(names["attend"](normal(1, 32, 64), 0), values.repeat(4, axis=1))


def test_recurrent_layers():
    run(*snippets("docs/recurrent.md"))


def test_a_users_sweep():
    test = run(*snippets("docs/cli.md"))["test_point"]
    points = test.pytestmark[0].args[1]
    assert {point.columns for point in points} == {1, 2}
    test(points[0])


def test_loading_weights():
    (code,) = snippets("docs/formats.md")
    code = code.replace('"path/to/model"', "folder").replace('"owner/Model-GGUF:Q4_K_M"', "file")
    names = run(code, folder=golden.checkpoint(golden.CHECKPOINTS[0]), file=decoders.locate("llama-iq4_xs"))
    assert names["dense"].shape[:1] == names["norm"].shape
    assert isinstance(names["weight"], iron.QuantizedWeight)


def test_checking_a_result(capsys):
    run(snippets("docs/operators.md")[0])
    assert capsys.readouterr().out == "0 ulp (allowed: 0)\n"


@pytest.mark.extensive
def test_the_row_operators():
    matmul, keys = operators.WeightOnlyMatmul(), iron.Array.zeros((4, 8, 64), "bf16")
    weight = iron.QuantizedWeight.quantize(normal(3072, 64), "int4")
    given = {
        "norm": operators.RMSNorm(),
        "rope": operators.RoPE(),
        "cast": operators.Cast("bf16"),
        "gamma": np.ones(64, "f"),
        "k_gamma": np.ones(64, "f"),
        "scale": 1.0,
        "keys": keys,
        "cos": np.ones((4, 32), "f"),
        "sin": np.zeros((4, 32), "f"),
        "tokens": 2,
        "position": 1,
        "x": normal(2, 64),
        "residual": normal(2, 64),
        "matmul": matmul,
        "packed": matmul.repack(weight),
    }
    run(snippets("docs/operators.md")[1], **given)
    squares = np.square(keys.numpy().astype("f")).mean(axis=(1, 2))
    np.testing.assert_allclose(squares, [0, 1, 1, 0], atol=0.01)


def test_a_matmul():
    weight, bias, x = iron.QuantizedWeight.quantize(normal(64, 128), "int4"), normal(64), normal(3, 128)
    code = snippets("docs/operators.md")[2]
    y = run(code, WeightOnlyMatmul=operators.WeightOnlyMatmul, weight=weight, bias=bias, x=x)["y"]
    expected = x @ weight.dequantize().T + bias
    assert np.linalg.norm(y - expected) < 0.005 * np.linalg.norm(expected)


def test_a_mixture_of_experts():
    weights, x = [iron.QuantizedWeight.quantize(normal(64, 128), "int4") for _ in range(3)], normal(1, 128)
    (code,) = [each for each in snippets("docs/operators.md") if "Experts" in each]
    mixture = run(code, iron=iron, weights=weights, **vars(operators))["mixture"]
    y = mixture(x.astype("bfloat16"), (2, 0), np.array([[0.75, 0.25]], "f")).astype("f")
    expected = x @ (0.75 * weights[2].dequantize() + 0.25 * weights[0].dequantize()).T
    assert np.linalg.norm(y - expected) < 0.02 * np.linalg.norm(expected)


def test_the_client(capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (code,) = snippets("docs/serve.md")
    with serving(Parrot()) as client:
        code = code.replace("http://127.0.0.1:8000/v1", str(client.base_url))
        run(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"))["client"].close()
    assert "What is the capital of France?" in capsys.readouterr().out


def test_the_product_of_the_matmuls_page(capsys):
    run(*snippets("docs/matmuls.md"))
    table = capsys.readouterr().out
    assert table.index("rows, ") < table.index("int8_gemv, ")
