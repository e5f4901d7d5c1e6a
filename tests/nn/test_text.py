"""Generating on torch models, against transformers' own loop."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from support import decoders

from iron import load_weights
from iron.cli import main
from iron.llm.generation import Generator
from iron.nn import load_model
from iron.nn.text import TorchModel

SIZES = {"vocab_size": 448, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
ATTENTION = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "gpt2": SIZES | {"num_attention_heads": 2},
    "mistral": ATTENTION | {"sliding_window": 4},
    "mamba": SIZES | {"initializer_range": 1.0},
    "t5": {"vocab_size": 448, "d_model": 32, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "rwkv": SIZES,
    "bloom": SIZES | {"n_head": 2},
    "openai-gpt": SIZES | {"num_attention_heads": 2},
}


def saved(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    network = kind.from_config(config).eval()
    network.save_pretrained(folder)
    for file in decoders.locate("qwen2").iterdir():
        if file.name.startswith(("tokenizer", "chat_template")):
            shutil.copy(file, folder)
    return network


@pytest.mark.first(4)
@pytest.mark.parametrize("family", CONFIGS)
def test_one_state_follows_transformers_through_longer_and_shorter_prompts(family, tmp_path):
    network = saved(family, tmp_path)
    checkpoint = load_weights(tmp_path)
    text, state = Generator(checkpoint, 448), TorchModel(network, checkpoint).new_state()
    first = [5, 6, 7, 8, 9, 10]
    for prompt in (first, None, [*first[:3], 40, 41]):
        prompt = prompt or [*state.ids, 20, 21, 22]
        state = state.copy()
        answer = text.generate(state, prompt, max_tokens=5)
        list(answer)
        given = [*prompt, 1] if family == "t5" else prompt
        wanted = network.generate(
            torch.tensor([given]), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
        assert answer.ids == [int(row.argmax()) for row in wanted.logits]
        state.truncate(0 if family == "t5" else len(prompt) - 1)
        logits = state.feed_prompt(prompt[len(state.ids) :])
        np.testing.assert_allclose(logits, wanted.logits[0][0], atol=1e-3)
    assert answer.cached_tokens == (3 if family in ("gpt2", "bloom") else 0)
    assert (state.nbytes > 0) == (family != "openai-gpt")


def test_a_family_that_only_torch_knows_can_chat(tmp_path):
    network = saved("gpt2", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = tokenizer.decode(network.generate(**prompt, max_new_tokens=1)[0, -1:])
    result = CliRunner().invoke(main, ["chat", str(tmp_path), "-n", "1"], input="hi\n")
    assert (result.exit_code, result.stdout) == (0, expected + "\n")
    assert "Weights: torch.float32" in result.stderr


def test_a_vocabulary_that_only_transformers_reads(tmp_path):
    saved("gpt2", tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    result = CliRunner().invoke(main, ["generate", str(tmp_path), "a b c", "--raw", "-n", "1"])
    assert "prefill: 4 tokens" in result.stderr


def test_warming_up_computes_one_row_of_logits(tmp_path):
    saved("mistral", tmp_path)
    network, shapes = load_model(tmp_path, quantize="int8", lm_head=True), []
    network.lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    TorchModel(network, load_weights(tmp_path)).warm_up()
    assert shapes == [(1, 448)]
