"""How each family of models writes its thinking and its calls of tools.

These two tables are all that tells the families apart. `reading.py` parses an answer by them, and
`grammar.py` constrains one.
"""

import re
from dataclasses import astuple, dataclass, replace
from typing import Literal

from iron.llm.tokenizer import Tokenizer


@dataclass(frozen=True)
class ThoughtFormat:
    opening: str
    closing: str
    answer_opening: str = ""  # This comes before the answer's text, with or without a thought.


@dataclass(frozen=True)
class CallFormat:
    """A call is `start`, `before_name`, its name, `after_name`, its arguments, `after_arguments` and `end`.

    With `listed`, the calls of one answer share a `start` and an `end`, between which they form a list.
    """

    sign: str  # A template is of this family if it matches this pattern.
    start: str
    before_name: str = ""
    after_name: str = ""
    arguments: Literal["json", "xml", "gemma", "python"] = "json"
    after_arguments: str = ""
    end: str = ""
    listed: bool = False
    between: str | None = ""  # This separates two calls. With None, an answer has one at most.
    other_markers: str = ""  # Models of the family may write these too.
    end_token: str = ""  # The model ends its turn with this after a call.
    short_ids: bool = False  # The template refuses a call's id unless it is nine letters and digits.

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, which holds the name and the arguments."""
        return self.before_name.lstrip().startswith("{")


CHANNELS = ThoughtFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
THOUGHT_FORMATS = (
    CHANNELS,  # gpt-oss
    ThoughtFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtFormat("[THINK]", "[/THINK]"),  # Magistral and Ministral
    ThoughtFormat("<think>", "</think>"),  # Qwen, DeepSeek, LFM and SmolLM3
)

GEMMA_QUOTE = '<|"|>'
_OBJECT = CallFormat("", "", '{"name": "', '", "arguments": ', after_arguments="}")
_OBJECTS = replace(_OBJECT, listed=True, between=", ")
# The first that matches the template is taken.
CALL_FORMATS = {
    "gpt-oss": CallFormat(
        sign=r"<\|channel\|>",
        start="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        between=None,
        end_token="<|call|>",
    ),
    "gemma4": CallFormat(
        sign=r"<\|tool_call>",
        start="<|tool_call>",
        before_name="call:",
        after_name="{",
        arguments="gemma",
        after_arguments="}",
        end="<tool_call|>",
        other_markers=GEMMA_QUOTE,
        end_token="<|tool_response>",
    ),
    "qwen3.5": CallFormat(
        sign=r"<parameter=",
        start="<tool_call>",
        before_name="\n<function=",
        after_name=">\n",
        arguments="xml",
        after_arguments="</function>\n",
        end="</tool_call>",
        between="\n",
    ),
    "lfm2": CallFormat(
        sign=r"<\|tool_(call|list)_start\|>|List of tools: \[",
        start="<|tool_call_start|>",
        after_name="(",
        arguments="python",
        after_arguments=")",
        end="<|tool_call_end|>",
        listed=True,
        between=", ",
    ),
    "mistral": CallFormat(
        sign=r"\[ARGS\]", start="[TOOL_CALLS]", after_name="[ARGS]", other_markers="[CALL_ID]", short_ids=True
    ),
    "mistral-nemo": replace(_OBJECTS, sign=r"\[TOOL_CALLS\]", start="[TOOL_CALLS]", short_ids=True),
    "granite3": replace(_OBJECTS, sign=r"<\|tool_call\|>", start="<|tool_call|>"),
    "hermes": replace(
        _OBJECT,
        sign=r"(?s)\A(?!.*<arg_key>).*<tool_call>",  # GLM has this tag too, but no JSON in it.
        start="<tool_call>",
        before_name='\n{"name": "',
        after_arguments="}\n",
        end="</tool_call>",
        between="\n",
    ),
    # With no start, only the beginning of an answer can be a call.
    "llama3": replace(
        _OBJECT, sign=r'"parameters": dictionary', after_name='", "parameters": ', between=None
    ),
}
# These enclose a tool's result. Many tokenizers have tokens for them that are not marked as special.
RESULT_MARKERS = ("<tool_response>", "</tool_response>", "<|tool_response>", "<tool_response|>", GEMMA_QUOTE)
PLAIN_CALLS = CALL_FORMATS["hermes"]  # A model whose template knows no tools is taught this.


@dataclass(frozen=True)
class Dialect:
    thoughts: ThoughtFormat | None = None
    calls: CallFormat = PLAIN_CALLS
    knows_tools: bool = False  # The template describes the tools, and takes their results.
    writes_calls: bool = False  # The template writes out the calls of earlier answers.
    knows_thoughts: bool = False  # The template has their markers, and not only the vocabulary.

    def marker_tokens(self, tokenizer: Tokenizer, with_calls: bool) -> frozenset[int]:
        """Find the special tokens that belong to these formats, and so must reach the reader as text."""
        parts = astuple(self.thoughts) if self.thoughts else ()
        if with_calls:
            calls = self.calls
            parts += (calls.start, calls.after_name, calls.end, calls.other_markers)
        markers = "\n".join(parts)
        return frozenset(token for token, text in tokenizer.special.items() if text in markers)


def find_dialect(template: str, tokenizer: Tokenizer) -> Dialect:
    """Recognize a model's formats from the source of its chat template, and from its vocabulary."""

    def is_known(thoughts: ThoughtFormat) -> bool:
        return thoughts.opening in template or tokenizer.token_id(thoughts.closing) is not None

    thoughts = next(filter(is_known, THOUGHT_FORMATS), None)
    if re.search(CALL_FORMATS["gpt-oss"].sign, template):
        thoughts = CHANNELS
    knows_thoughts = thoughts is CHANNELS or (thoughts is not None and thoughts.opening in template)
    calls = CALL_FORMATS["gpt-oss"] if thoughts is CHANNELS else PLAIN_CALLS
    dialect = Dialect(thoughts, calls, knows_thoughts=knows_thoughts)
    if re.search(r"\btools\b", template):
        for calls in CALL_FORMATS.values():
            if re.search(calls.sign, template):
                return replace(dialect, calls=calls, knows_tools=True, writes_calls="tool_calls" in template)
    return dialect
