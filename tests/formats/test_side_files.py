"""Chat templates, end tokens and the context length, from every place where models keep them."""

import json
import shutil

import pytest
from support import golden

from iron import load_weights
from iron.checkpoints import side_files
from iron.errors import CheckpointError

IDS = {"</s>": 2, "t7": 7, "t8": 8, "<|im_end|>": 9, "<|end|>": 10}


@pytest.fixture
def model(tmp_path):
    """Opens a small model after writing bytes to its files, or adding keys to them."""
    folder = tmp_path / "model"
    shutil.copytree(golden.checkpoint("ct-w8a16"), folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)

    def changed(files):
        for name, content in files.items():
            path = folder / name
            path.parent.mkdir(exist_ok=True)
            if isinstance(content, dict):
                old = json.loads(path.read_bytes()) if path.exists() else {}
                content = json.dumps(old | content).encode()
            path.write_bytes(content)
        return load_weights(folder)

    return changed


def test_each_place_of_a_template_outranks_those_before_it(model):
    assert side_files.chat_template(model({})) is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "\ufeff2"}]
    places = {
        "processor_config.json": {"chat_template": "0"},
        "chat_template.json": {"chat_template": "1"},
        "tokenizer_config.json": {"chat_template": named},
        "additional_chat_templates/default.jinja": b"3",
        "chat_template.jinja": "4".encode("utf-8-sig"),
    }
    for number, (name, content) in enumerate(places.items()):
        checkpoint = model({name: content})
        assert side_files.chat_template(checkpoint) == (str(number), checkpoint.folder / name)


def test_end_tokens_come_from_every_file(model):
    files = {
        "config.json": {"eos_token_id": [3, -1], "text_config": {"eos_token_id": "4"}},
        "generation_config.json": {"eos_token_id": [5, 6]},
        "tokenizer_config.json": {"eos_token": "t7", "chat_template": "{{ '<|im_end|>' }}"},
        "special_tokens_map.json": {"eos_token": {"content": "t8"}},
    }
    assert side_files.end_tokens(model(files), IDS.get) == {3, 4, 5, 6, 7, 8, 9}


def test_the_older_file_of_special_tokens_wins_only_over_an_old_config(model):
    checkpoint = model({"special_tokens_map.json": {"bos_token": "t8"}})
    assert side_files.special_tokens(checkpoint)["bos_token"] == "t8"
    checkpoint = model({"tokenizer_config.json": {"added_tokens_decoder": {}}})
    assert side_files.special_tokens(checkpoint)["bos_token"] == "<s>"


@pytest.mark.parametrize(("value", "stops"), [(None, ()), (" a", (" a",)), (["\n", "", "b"], ("\n", "b"))])
def test_stop_strings_keep_their_spaces(model, value, stops):
    assert side_files.stop_strings(model({"generation_config.json": {"stop_strings": value}})) == stops


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, 512),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}}, 1024),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, 2048),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}}, 512),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 512),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, 1024),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}, "model_type": "gemma3_text"}, 512),
        ({"text_config": {"max_position_embeddings": 77}}, 77),
        ({"max_position_embeddings": None}, None),
    ],
)
def test_context_length(model, config, length):
    assert side_files.context_length(model({"config.json": config})) == length


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "{{ x }}".encode("utf-16"), "UTF-8"),
        ("chat_template.jinja", b"", "empty"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("chat_template.json", b"{", "not valid JSON"),
        ("chat_template.json", {"chat_template": 3}, "must be text"),
        ("tokenizer_config.json", {"chat_template": [{"name": "rag", "template": "x"}]}, "rag, none is"),
        ("tokenizer_config.json", {"eos_token": 2}, "eos_token must be"),
        ("special_tokens_map.json", b"[]", "must be a JSON object"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id must be an integer"),
        ("generation_config.json", {"stop_strings": [1]}, "stop_strings must be"),
        ("adapter_config.json", {"peft_type": "LORA"}, "LoRA"),
    ],
)
def test_an_odd_file_is_named(model, name, content, cause):
    checkpoint = model({name: content})
    with pytest.raises(CheckpointError, match=f"{name}: .*{cause}"):
        side_files.check_no_adapter(checkpoint)
        side_files.end_tokens(checkpoint, IDS.get)
        side_files.stop_strings(checkpoint)
