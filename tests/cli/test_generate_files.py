"""`iron generate` heeds each of a model's files, and names the one that is damaged."""

import io
import json
import re
import shutil

import pytest
import sentencepiece
from support import golden
from support.models import edit

from iron import load_weights
from iron.llm.prompts import Prompter

TEMPLATE = "{% for m in messages %}t20 {{ m.content }} t21 {% endfor %}t22"
PARTS = TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(golden.checkpoint("ct-w8a16"), tmp_path / "model")


torch_alone = pytest.mark.parametrize("words", ["torch"], indirect=True)


@pytest.fixture(params=["iron", "torch"])
def words(iron, folder, request):
    def run(*options, prompt="t5 t6 t7", status=0):
        options += ("--engine", request.param)
        result = iron("generate", folder, prompt, "-n", 6, "--temperature", 0, *options, status=status)
        return result.stderr if status else result.stdout.split()

    return run


def update(file, **values):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


@pytest.mark.parametrize("name", ["tokenizer_config", "special_tokens_map", "config", "generation_config"])
def test_an_end_token_from_any_file_ends_the_answer(folder, words, name):
    free = words()
    end = next(word for word in free if word != free[0])
    token = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"][end]
    update(folder / f"{name}.json", **{"eos_token": end} if "token" in name else {"eos_token_id": [2, token]})
    assert words() == free[: free.index(end)]


def test_stop_strings(iron, folder, words):
    free = " ".join(words())
    for stop in (free[5:9], free.split()[-1], free[:2], "absent"):  # the first spans two tokens
        update(folder / "generation_config.json", stop_strings=["", stop])
        assert words() == free.partition(stop)[0].split()
    update(folder / "generation_config.json", stop_strings=free.split()[0])
    assert re.search("decode: [01] tokens", iron("generate", folder, "t5 t6 t7", "--temperature", 0).stderr)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("chat_template.json", TEMPLATE),
        ("processor_config.json", "\ufeff" + TEMPLATE),
        (
            "tokenizer_config.json",
            [{"name": "rag", "template": "t9"}, {"name": "default", "template": TEMPLATE}],
        ),
    ],
)
def test_a_template_from_any_file(folder, name, template):
    update(folder / name, chat_template=template)
    text = Prompter(load_weights(folder))
    expected = [text.tokenizer.token_id(word) for word in ("t20", "t5", "t21", "t22")]
    assert text.prompt([{"role": "user", "content": "t5"}]) == expected


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_yarn_lengthens_the_context(folder, words, key):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
    update(folder / "config.json", max_position_embeddings=8, **{key: yarn})
    assert len(words(prompt="t5 " * 30)) <= 2
    assert "context holds 32" in words(prompt="t5 " * 32, status=1)


def test_settings_for_other_ways_of_generating_are_passed_over(folder, words):
    free = words()
    odd = {
        "penalty_alpha": 0.6,
        "top_k": 4,
        "num_beams": 4,
        "token_healing": True,
        "prompt_lookup_num_tokens": 3,
    }
    update(folder / "generation_config.json", **odd, pad_token_id=-1, max_length=2)
    assert words() == free


def test_settings_meant_for_other_machines_and_servers(iron, folder, words):
    free = words()
    update(folder / "config.json", attn_implementation="flash_attention_2")
    update(folder / "generation_config.json", do_sample=True, top_k=-1)
    assert words("--temperature", 1e-4) == free


def test_a_tokenizer_with_code_of_its_own(folder, words):
    free = words()
    update(
        folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}
    )
    assert words() == free
    (folder / "tokenizer.json").unlink()
    said = words(status=1)
    assert re.search(r"tokenizer(_config)?\.json", said) and "trust_remote_code" not in said


def test_a_template_that_loses_the_prompt_is_warned_of(iron, folder):
    (folder / "chat_template.jinja").write_text("t20 {{ prompt }}")
    assert "leaves the prompt out" in iron("generate", folder, "t5", "-n", 1).stderr


@torch_alone
def test_an_overflow_names_the_dtype(folder, words):
    edit(folder, lambda tensors: tensors["model.layers.0.post_attention_layernorm.weight"].mul_(5000))
    assert "--dtype bf16" in words("--dtype", "f16", status=1)
    assert words("--dtype", "bf16")
    edit(folder, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    assert "not finite" in words(status=1)


def test_a_lone_sentencepiece_model(folder, words):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc cab bac"] * 9),
        model_writer=model,
        vocab_size=12,
        model_type="bpe",
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": false}'
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("cab")
    assert Prompter(load_weights(folder)).prompt("cab") == expected
    words(prompt="cab")
    (folder / "tokenizer.model").write_bytes(b"damaged")
    assert "tokenizer.model" in words(status=1)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1"),
        ("tokenizer_config.json", b'{"eos_token": 2}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}'),
        ("tokenizer_config.json", '{"eos_token": "é"}'.encode("cp1252")),
        ("special_tokens_map.json", b"[]"),
        ("added_tokens.json", b"{"),
        ("chat_template.json", b""),
        ("chat_template.jinja", b"{% for"),
        ("chat_template.jinja", b"{{ 1 + messages }}"),
        ("chat_template.jinja", "é".encode("utf-16")),
        ("generation_config.json", b'{"eos_token_id": "</s>"}'),
        ("generation_config.json", b'{"stop_strings": [1]}'),
        ("generation_config.json", b'{"repetition_penalty": "high"}'),
        ("generation_config.json", None),
        ("adapter_config.json", b"{}"),
    ],
)
def test_a_damaged_or_odd_file_is_named(folder, words, name, data):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("absent") if data is None else (folder / name).write_bytes(data)
    assert name in words(status=1)


@torch_alone
def test_errors_advise_nothing_that_a_command_cannot_do(folder, words):
    update(folder / "config.json", num_hidden_layers=0)
    said = words(status=1)
    assert "no place for" in said and "strict" not in said
    update(folder / "config.json", model_type="vit")
    assert "ViTModel, which does not make text" in words(status=1)
