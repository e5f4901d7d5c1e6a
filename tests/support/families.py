"""A tiny tokenizer with each family's markers as special tokens, and a template that shows the family."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from support.decoders import text_folder
from support.numpy_decoder import State

from iron import load_weights
from iron.llm.generation import Generator

VOCABULARY = 480
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
)
_OPEN = "<|im_start|>assistant\n"
# The words by which its template is known, and its special tokens.
FAMILIES = {
    "hermes": ("<tool_call>", []),
    "qwen3.5": ("<tool_call> <parameter=", []),
    "gemma4": (
        "<|tool_call> <|channel>thought",
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
    ),
    "gpt-oss": (
        "<|channel|>",
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>", "<|return|>"],
    ),
    "lfm2": ("<|tool_call_start|>", ["<|tool_call_start|>", "<|tool_call_end|>"]),
    "mistral": ("[ARGS] [THINK]", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]),
    "mistral-nemo": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "granite3": ("<|tool_call|>", ["<|tool_call|>"]),
    "llama3": ('"parameters": dictionary', ["<|python_tag|>"]),
    "plain": (None, []),
}
_folder = tempfile.TemporaryDirectory()


@functools.cache
def family_text(family, prompt_end="", thinks=True):
    signs, special = FAMILIES[family]
    folder = text_folder("qwen2", Path(tempfile.mkdtemp(dir=_folder.name)))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([tokenizers.AddedToken("</tool_response>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    if signs:
        template = "{# " + signs + " #}{% if tools %}{{ tools | tojson }}{% endif %}" + _TURNS
    if thinks:
        template += "{# <think> #}"
    (folder / "chat_template.jinja").write_text(template + _OPEN + prompt_end + "{{ '' }}")
    return Generator(load_weights(folder), VOCABULARY)


def saying(text, *answers, context=4096):
    """The state of a model that would like to give these answers in turn, whatever it is asked."""
    script = iter([token for answer in answers for token in text.tokenizer.encode(answer + "<|im_end|>")])
    return State(lambda _: 9 * np.eye(1, VOCABULARY, next(script)), context)


def tool(name, strict=False, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}
