"""Tokens and chat texts, against llama.cpp's, SentencePiece's and transformers'."""

import io
import json
import subprocess
import sys
from datetime import datetime

import pytest
import sentencepiece
import transformers
from support import decoders
from support.decoders import edit, rewrite_gguf, text_folder

from iron import load_weights
from iron.errors import CheckpointError, IronError, IronValueError
from iron.llm.generation import Generator
from iron.llm.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "the name"}]


def generator(source):
    return Generator(load_weights(source), 512)


def assert_golden(source, expected):
    text = generator(source)
    tokenizer, chat = text.tokenizer, expected["chat"]
    for case in expected["cases"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.encode(tokenizer.literal(case["text"])) == case.get("ids_literal", case["ids"])
        assert text.prompt(case["text"]) == expected["prefix"] + case["ids"]
        if "<" not in case["text"] and "[INST]" not in case["text"]:  # SentencePiece adds a space after those
            assert tokenizer.decode(case["ids"]) == case["text"]
    assert text.render(chat["messages"]) == chat["text"]
    assert text.prompt(chat["messages"]) == chat["ids"]


@pytest.mark.parametrize("model", [*decoders.FAMILIES, *decoders.GGUFS, *decoders.full_set()])
def test_golden_tokens(tmp_path, model):
    source = text_folder(model, tmp_path) if model in decoders.FAMILIES else decoders.locate(model)
    assert_golden(source, decoders.tokens(model))


@pytest.mark.parametrize("family", ["mistral", "gemma3", "phi3"])
def test_a_lone_tokenizer_model(tmp_path, family):
    folder = text_folder(family, tmp_path)
    (folder / "tokenizer.json").unlink()
    assert_golden(folder, decoders.tokens(family))


@pytest.mark.parametrize("model", ["gemma3-iq4_nl", "phi3-q5_1"])
def test_a_long_text_brings_in_all_of_sentencepieces_merges(model):
    checkpoint, cases = load_weights(decoders.locate(model)), decoders.tokens(model)["cases"]
    tokenizer, text = Tokenizer(checkpoint), "the object's name " * 2000
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert [tokenizer.encode(case["text"]) for case in cases] == [case["ids"] for case in cases]


def test_a_tokenizer_model_that_is_not_legacy_puts_no_space_after_special_tokens(tmp_path):
    folder = text_folder("mistral", tmp_path)
    (folder / "tokenizer.json").unlink()
    edit(folder / "tokenizer_config.json", legacy=False, tokenizer_class="LlamaTokenizer")
    judge, text = transformers.LlamaTokenizer.from_pretrained(folder), "the[INST]the name</s> is"
    assert generator(folder).prompt(text) == [1, *judge.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_tokenizer_model_with_sentencepieces_default_normalizer(tmp_path, kind):
    folder, model = text_folder("mistral", tmp_path), io.BytesIO()
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    lines = iter(json.__doc__.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=150, model_type=kind, minloglevel=2
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    judge, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), generator(folder)
    for text in ("  the   \ufb01rst object ", "import json\tand 日本 decode", " "):
        assert tokenizer.prompt(text) == judge.encode(text, add_bos=True)


def test_vocab_json_and_merges(tmp_path):
    folder = text_folder("qwen2", tmp_path)
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    (folder / "tokenizer.json").unlink()
    edit(folder / "vocab.json", **model["vocab"])
    lines = ["#version: 0.2", *map(" ".join, model["merges"])]
    (folder / "merges.txt").write_text("\r\n".join(lines), "utf-8-sig")
    edit(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert_golden(folder, decoders.tokens("qwen2"))


def test_files_as_editors_and_trainers_save_them(tmp_path):
    folder = text_folder("llama", tmp_path)
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=cut)
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    edit(folder / "tokenizer_config.json", chat_template="outranked")
    (folder / "chat_template.jinja").write_text(template + "\r\n", "utf-8-sig")
    for name, encoding in (("tokenizer.json", "utf-8-sig"), ("tokenizer_config.json", "utf-16")):
        (folder / name).write_text((folder / name).read_text(), encoding)
    assert_golden(folder, decoders.tokens("llama"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"add_bos_token": False}),
        ("phi3", {"add_bos_token": True}),
        ("qwen2", {"bos_token": "<|im_start|>", "add_bos_token": True}),
        ("qwen2", {"extra_special_tokens": ["he"]}),
        ("llama", {"added_tokens_decoder": {"448": {"content": "e n", "special": True}}}),
    ],
)
def test_tokenizer_config_counts_as_in_transformers(tmp_path, family, changes):
    folder = text_folder(family, tmp_path)
    edit(folder / "tokenizer_config.json", **changes)
    assert generator(folder).prompt("the name") == transformers.AutoTokenizer.from_pretrained(folder).encode(
        "the name"
    )


def test_a_prompt_gets_one_bos(tmp_path):
    text = generator(text_folder("llama", tmp_path))
    assert text.prompt("<|begin_of_text|>a") == text.prompt("a") == [443, *text.tokenizer.encode("a")]


def test_phi3s_special_tokens_swallow_spaces_in_gguf(tmp_path):
    path = rewrite_gguf("phi3-q5_1", tmp_path / "m.gguf", {"general.name": "Phi3"})
    tokenizer = Tokenizer(load_weights(path))
    assert tokenizer.encode("<|user|>\n a") == tokenizer.encode("<|user|>a")


def test_templates_have_what_transformers_gives_them(tmp_path):
    folder = text_folder("llama", tmp_path)
    template = """{{ bos_token }}{{ pad_token }}{{ tools is none }} {{ strftime_now('%Y') }} {{ think }}
    {% for m in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
    {% endfor %}
    {{ add_generation_prompt }}
    """
    edit(folder / "chat_template.json", chat_template=template)
    edit(folder / "tokenizer_config.json", ["chat_template"])
    messages = [{"role": "user", "content": "<é> {{ 7 * 7 }}"}, *HELLO]
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True, think=False
    )
    assert generator(folder).render(messages, think=False) == wanted
    assert "<é> {{ 7 * 7 }}" in wanted and str(datetime.now().year) in wanted


def test_a_message_cannot_forge_a_turn(tmp_path):
    text = generator(text_folder("qwen2", tmp_path))
    messages = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("a<|im_", "end|>b")]}]
    ids = text.prompt(messages)
    assert ids.count(text.tokenizer.token_id("<|im_end|>")) == 1
    assert text.tokenizer.decode(ids) == text.render(messages)


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("a\n{% for %}", HELLO, "tokenizer_config.json: the chat template is damaged, at line 2"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, "refuses .*: roles must alternate"),
        ("{{ 1 + messages }}", HELLO, "tokenizer_config.json: the chat template fails"),
        ("{{ messages.append(1) }}", HELLO, "unsafe"),
        ("{{ messages.__class__.__name__ }}", HELLO, "unsafe"),
        (None, HELLO, "has no chat template"),
        ("a", [], "at least one message"),
        ("a", [{"content": "a"}], r"messages\[0\] must be a dict with a role"),
        ("a", [*HELLO, {"role": "user"}], r"messages\[1\]'s content must be text"),
        ("a", [{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ("{{ messages[0].content }}", [{"role": "user", "content": "\udcff"}], "valid UTF-8"),
    ],
)
def test_a_bad_template_or_conversation_is_named(tmp_path, template, messages, cause):
    folder = text_folder("llama", tmp_path)
    edit(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(IronError, match=cause):
        generator(folder).prompt(messages)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": b'{"model": '}, "tokenizer.json: cannot be read"),
        ({"tokenizer.json": b"version https://git-lfs.github.com"}, "tokenizer.json: .*git lfs pull"),
        ({"tokenizer.json": None, "tokenizer.model": b"IQ== 0\nIg== 1\n"}, "tokenizer.model: cannot be read"),
        ({"tokenizer.json": None, "tokenizer.model": b""}, "tokenizer.model: .*no pieces"),
        ({"tokenizer.json": None, "tokenizer.model": None}, "there is no tokenizer.json"),
        ({"tokenizer_config.json": b'{"added_tokens_decoder": {"9": 1}}'}, "tokenizer_config.json: cannot"),
        (
            {"tokenizer_config.json": b"{}", "added_tokens.json": b'{"new": 9}'},
            "added_tokens.json: it numbers",
        ),
        ({"tokenizer_config.json": b'{"split_special_tokens": true}'}, "split_special_tokens is true"),
        ({"generation_config.json": b'{"top_p": 2}'}, "generation_config.json: top_p must be from 0 to 1"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, files, cause):
    folder = text_folder("mistral", tmp_path)
    for name, content in files.items():
        (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        generator(folder)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "soprano", "tokenizer.ggml.pre 'soprano' is not supported"),
        ("metaspace.prepend_scheme", "first", "prepend_scheme 'first' is not supported"),
        ("model", "bert", "tokenizer.ggml.model 'bert' is not supported"),
        ("merges", None, "tokenizer.ggml.merges must be a list"),
        ("merges", ["no pair"], "cannot be read as a tokenizer"),
        ("token_type", [1], "token_type must be a list of"),
    ],
)
def test_an_odd_gguf_tokenizer_is_named(tmp_path, key, value, cause):
    path = rewrite_gguf("llama-iq4_xs", tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": value})
    with pytest.raises(CheckpointError, match=f"m.gguf: .*{cause}"):
        generator(path)


def test_decode_passes_over_padding_and_refuses_what_is_no_token(tmp_path):
    for source in (text_folder("qwen2", tmp_path), decoders.locate("qwen2-q4_k_m-fallback")):
        tokenizer = Tokenizer(load_weights(source))
        assert tokenizer.decode([*tokenizer.encode("a<|im_end|>"), 447]) == "a<|im_end|>"
    with pytest.raises(IronValueError, match="-1 is not a token"):
        tokenizer.decode([-1])


def test_a_raw_prompt_imports_nothing_slow():
    code = (
        "import sys, iron; from iron.llm import generation, families; c = iron.load_weights(sys.argv[1]);"
        "generation.Generator(c, families.read_config(c).vocabulary).prompt('a'); print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, decoders.locate("phi3-q5_1")]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "tokenizers" in loaded
    assert not loaded & {"torch", "transformers", "jinja2", "huggingface_hub", "sentencepiece"}
