import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from click.testing import CliRunner
from support import decoders, golden

import iron.llm
import iron.nn
from iron.cli import main

SUMMARY = re.compile(
    r"backend: (?P<backend>.+) \| prefill: (?P<prompt>\d+) tokens, [\d.]+ tokens/s"
    r" \| decode: (?P<decoded>\d+) tokens, (?P<rate>.+) \| engine: (?P<engine>\w+)"
)
TEMPLATE = "{% for message in messages %}{{ message.content }} {{ message.content }} {% endfor %}"


each_engine = pytest.mark.parametrize("engine", ["iron", "torch"])


def generate(*arguments, engine="auto", stdin=None):
    words = ["generate", *map(str, arguments), "--engine", engine]
    return CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)


def summary(result):
    assert result.exit_code == 0, result.output
    return SUMMARY.fullmatch(result.stderr.splitlines()[-1])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(golden.checkpoint("awq-4bit-g32"), tmp_path / "model")


@pytest.fixture
def prompt(folder):
    """Three tokens."""
    return transformers.AutoTokenizer.from_pretrained(folder).decode([10, 20, 30])


def test_streams_what_the_model_generates(folder, prompt):
    result = generate(folder, prompt, "-n", 5, "--temperature", 0, engine="torch")
    tokens = iron.nn.load_model(folder).generate(
        torch.tensor([[10, 20, 30]]), max_new_tokens=5, do_sample=False, use_cache=True
    )[0, 3:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert result.stdout == " " + tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
    assert summary(result).group("prompt", "decoded") == ("3", str(len(tokens) - 1))
    assert re.fullmatch(r"[\d.]+ tokens/s, [\d.]+ tokens a pass", summary(result)["rate"])
    assert result.stderr.startswith("Loading")


def test_our_engine_streams_what_its_model_generates(folder, prompt):
    result = generate(folder, prompt, "-n", 5, "--temperature", 0, "--kv", "bfloat16", "--dtype", "BF16")
    answer = iron.llm.load(folder).generate(prompt, max_tokens=5, temperature=0)
    assert result.stdout == "".join(answer) + "\n"
    assert summary(result).group("prompt", "decoded", "engine") == ("3", str(len(answer.ids) - 1), "iron")


def test_torch_takes_what_our_engine_does_not(folder, prompt):
    assert summary(generate(folder, prompt, "-n", 1, "--dtype", "float32"))["engine"] == "torch"
    assert "--kv is not for the torch" in generate(folder, prompt, "--kv", "fp8", engine="torch").stderr
    decoders.edit(folder / "config.json", hidden_act="relu")
    assert summary(generate(folder, prompt, "-n", 1))["engine"] == "torch"
    refused = generate(folder, prompt, engine="iron")
    assert refused.exit_code == 1 and "hidden_act" in refused.stderr


def test_a_prompt_from_standard_input(folder, prompt):
    expected = generate(folder, prompt, "-n", 3, "--temperature", 0).stdout
    for dash, data in [([], f"{prompt}\n".encode()), (["-"], f"{prompt}\r\n".encode("utf-8-sig"))]:
        assert generate(folder, *dash, "-n", 3, "--temperature", 0, stdin=data).stdout == expected
    assert "not UTF-8" in generate(folder, stdin=prompt.encode("utf-16")).stderr


@each_engine
def test_the_context_can_be_set(folder, prompt, engine):
    assert (
        summary(generate(folder, prompt, "--temperature", 0, "--context", 5, engine=engine))["decoded"] == "1"
    )
    assert "raise --context" in generate(folder, prompt, "--context", 3, engine=engine).stderr


@each_engine
@pytest.mark.variants
def test_names_the_back_end(folder, backend, engine):
    one_token = transformers.AutoTokenizer.from_pretrained(folder).decode([10])
    result = generate(folder, one_token, "-n", 1, "--backend", backend, engine=engine)
    assert summary(result).group("backend", "rate") == (backend, "too short to time")


@each_engine
def test_chat_template(folder, prompt, engine):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for options, tokens in [([], "6"), (["--system", prompt], "12"), (["--raw"], "3")]:
        assert summary(generate(folder, prompt, "-n", 1, *options, engine=engine))["prompt"] == tokens


@each_engine
def test_it_says_what_the_weights_are(folder, prompt, engine):
    assert "Weights: int4" in generate(folder, prompt, "-n", 1, engine=engine).stderr


def test_standard_input_that_is_closed_or_endless(folder, monkeypatch):
    command = ["sh", "-c", '"$0" -m iron generate "$1" <&-', sys.executable, folder]
    closed = subprocess.run(command, capture_output=True, text=True)
    assert closed.returncode == 2 and "standard input is closed" in closed.stderr
    monkeypatch.setattr("iron.cli.llm.MAX_PROMPT_CHARACTERS", 10)
    assert "10 characters" in generate(folder, stdin="a" * 11).stderr


@each_engine
def test_a_seed_repeats_a_sample(folder, prompt, engine):
    texts = [
        generate(folder, prompt, "-n", 8, "--temperature", 5, "--seed", seed, engine=engine).stdout
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


@each_engine
def test_stops_at_the_end_of_the_context(folder, prompt, engine):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 5}))
    assert summary(generate(folder, prompt, "--temperature", 0, engine=engine))["decoded"] == "1"
    refused = generate(folder, f"{prompt} {prompt}", engine=engine)
    assert re.search("the prompt has 6 tokens, but the.* context holds 5", refused.stderr)


@each_engine
def test_bad_input(folder, prompt, engine):
    for arguments, message in [
        ((folder / "absent", prompt), "no such folder"),
        ((folder, ""), "at least one token"),
        ((folder, "\udcff"), "UTF-8"),
        ((folder, prompt, "--quantize", "int4"), "quantized already"),
        ((folder, prompt, "--system", prompt), "needs a chat template"),
        ((folder, prompt, "--temperature", "nan"), "finite"),
    ]:
        result = generate(*arguments, engine=engine)
        assert result.exit_code and message in result.stderr and not result.stdout
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in generate(folder, prompt, engine=engine).stderr.splitlines()[-1]


@pytest.mark.extensive
def test_without_the_extra(folder, prompt):
    def run(*options):
        script = "import sys; sys.modules['torch'] = None; from iron.cli import main; main()"
        command = [sys.executable, "-c", script, "generate", folder, prompt, "-n", "2", *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert "is for the torch engine" in (result := run("--dtype", "f32")).stderr
    assert result.returncode == 0 and result.stderr.endswith("engine: iron\n")
    decoders.edit(folder / "config.json", model_type="olmo")
    for result in (run(), run("--engine", "torch")):
        assert result.returncode == 1
        assert 'pip install ".[torch]"' in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("scheme", ["int4", "int8", "mxfp8"])
@each_engine
@pytest.mark.spread(3)
def test_a_real_model_answers(smollm, scheme, engine):
    result = generate(smollm, "What is the capital of France?", "--quantize", scheme, "-n", 12, engine=engine)
    assert "Paris" in result.stdout
    assert summary(result)["backend"] in ("cpu", "npu")


@pytest.mark.parametrize(("encoding", "spell"), [("utf-8-sig", str), ("utf-16", str), ("utf-8", str.upper)])
def test_configs_as_people_save_them(folder, prompt, encoding, spell):
    (folder / "generation_config.json").write_text('{"do_sample": false, "repetition_penalty": 5.0}')
    expected = generate(folder, prompt, "-n", 6).stdout
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        values = json.loads((folder / name).read_text())
        if name == "config.json":
            values = {spell(key): value for key, value in values.items()}
        (folder / name).write_text(json.dumps(values), encoding)
    result = generate(folder, prompt, "-n", 6)
    assert summary(result) and result.stdout == expected


def test_a_stored_temperature_of_zero_is_greedy(folder, prompt):
    greedy = generate(folder, prompt, "-n", 4, "--temperature", 0).stdout
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.0}')
    result = generate(folder, prompt, "-n", 4)
    assert summary(result) and result.stdout == greedy
