"""From a prompt and its settings to an answer that is ready to run."""

import importlib.util
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief
from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import one_of
from iron.limits import MAX_TOP_LOGPROBS
from iron.llm.decoding import AnswerRules, Generation
from iron.llm.dialects import CHANNELS, Dialect, find_dialect
from iron.llm.drafts import Drafter, LookupDrafter, ModelDrafter, PassTimes
from iron.llm.passes import SHORT_ROWS
from iron.llm.prompts import Prompter
from iron.llm.protocols import DecoderState
from iron.llm.reading import AnswerReader
from iron.llm.sampling import Sampler, check_number, model_sampling
from iron.llm.stream import TextStream
from iron.llm.template import Messages
from iron.llm.tokenizer import Tokenizer
from iron.llm.tokens import as_ids, context_error
from iron.llm.tools import Schema, Toolset, check_schema, read_toolset, template_messages

if TYPE_CHECKING:
    from iron.llm.grammar import Constraint

# Each of OpenAI's levels of effort, with the nearest that chat templates know.
EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
_TAIL_TOKENS = 16  # A thought that the template opens is opened within so many tokens of the prompt's end.


class _Prompt(NamedTuple):
    ids: list[int]
    dialect: Dialect
    thinking: bool  # It ends inside a thought.
    may_think: bool = False  # The answer may begin a thought.


class Generator(Prompter):
    """All that a model's files say about text. One generator serves any number of answers at once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: int,
        tokenizer: Tokenizer | None = None,
        chat_template: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(checkpoint, tokenizer, chat_template)
        self.vocabulary = vocabulary
        self.sampling = model_sampling(checkpoint)
        self.stops = side_files.stop_strings(checkpoint)
        self.dialect = find_dialect(self.tool_template.text if self.tool_template else "", self.tokenizer)
        self.ends = side_files.end_tokens(checkpoint, self.tokenizer.token_id, self.template)
        # The tokenizer's class has a default, for when no file names an end.
        for text in (self.tokenizer.named.get("eos_token", ""), self.dialect.calls.end_token):
            if text and (token := self.tokenizer.token_id(text)) is not None:
                self.ends |= {token}
        self._tries: dict[Dialect, Any] = {}
        self._pass_times = PassTimes()
        # A draft model keeps its own cache for as long as the state that it drafts for lives.
        self._draft_states: weakref.WeakKeyDictionary[DecoderState, Any] = weakref.WeakKeyDictionary()

    def generate(
        self,
        state: DecoderState,
        prompt: str | Messages | Sequence[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        schema: Any = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        logprobs: int | None = None,
        echo: bool = False,
        draft: Any = "lookup",
        fit: bool = False,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Generation:
        """Check everything at once. The state is not touched until the answer is iterated.

        `settings` are the fields of `Sampling`, where None is the model's own. An answer that fills the
        context ends in a ContextError or, with `fit`, as if at `max_tokens`. `variables` go to the chat
        template. docs/llm.md and docs/agents.md describe the rest.
        """
        sampling = self.sampling.overridden(**settings)
        self._check_tokens("logit_bias", list(sampling.logit_bias))
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0 if echo else 1, whole=True)
        top_logprobs = _top_logprobs(logprobs)
        stops = self.stops + side_files.as_stop_strings(stop, "stop")
        toolset = read_toolset(tools, tool_choice, parallel_tool_calls)
        schema = _as_schema(schema)
        one_of(reasoning_effort, "reasoning_effort", (None, *EFFORTS))
        new_drafter = self._drafting(draft)

        if _is_chat(prompt):
            asked = self._chat_prompt(prompt, state.context, toolset, reasoning_effort, variables or {})
        elif toolset.offered:
            raise IronValueError("tools go with messages, but the prompt is text or tokens")
        else:
            asked = self._raw_prompt(prompt, state.context)
        if len(asked.ids) >= state.context:
            raise context_error(f"the prompt has {len(asked.ids)} tokens", state.context)
        self._check_tokens("the prompt", asked.ids)
        if fit and (max_tokens is None or len(asked.ids) + max_tokens > state.context):
            max_tokens = state.context - len(asked.ids)
        if reasoning_effort == "none":
            sampling = replace(
                sampling, suppress_tokens=[*sampling.suppress_tokens, *self._thought_openers()]
            )

        constraint = self._constraint(asked, toolset, schema)
        markers = asked.dialect.marker_tokens(self.tokenizer, with_calls=bool(toolset.allowed or constraint))
        continues = not _is_chat(prompt) and any(token not in self.tokenizer.special for token in asked.ids)
        if schema is not None or toolset.required:
            stops = ()  # One could cut the JSON short.
        rules = AnswerRules(
            sampler=Sampler(sampling, asked.ids),
            constraint=constraint,
            stream=TextStream(self.tokenizer, stops, continues, markers),
            reader=AnswerReader(asked.dialect, toolset, asked.thinking, is_json=schema is not None),
            ends=self.ends,
            max_tokens=max_tokens,
            top_logprobs=top_logprobs,
            echo=self._echo(prompt, asked.ids) if echo else None,
            new_drafter=new_drafter,
            pass_times=self._pass_times,
        )
        return Generation(state, asked.ids, rules)

    def prepare_drafts(self, state: DecoderState) -> None:
        """Run each size of pass once on an empty state, so that even a doubtful draft may use it."""
        for rows in SHORT_ROWS:
            if rows <= 1 + state.draft_room:
                start = time.perf_counter()
                state.feed_all([0] * rows)
                self._pass_times.record(rows - 1, time.perf_counter() - start)
                state.truncate(0)

    def check_draft(self, draft: Any) -> None:
        """Refuse a draft model whose tokens mean something else. Only its padding may differ."""
        if not isinstance(getattr(draft, "text", None), Generator):
            raise IronValueError(f'draft must be "lookup", None or a loaded model, but is {brief(draft)}')
        for token in range(0, self.vocabulary, max(self.vocabulary // 256, 1)):
            ours, theirs = self.tokenizer.spelling(token), draft.text.tokenizer.spelling(token)
            if ours and theirs and ours != theirs:
                raise IronValueError(
                    f"draft must be a model with the same vocabulary, but its token {token} is {theirs!r}, "
                    f"and this model's is {ours!r}"
                )

    def _raw_prompt(self, prompt: Any, context: int) -> _Prompt:
        if not isinstance(prompt, str | list | tuple | np.ndarray):
            raise IronTypeError(f"the prompt must be text, or a list of messages, but is {brief(prompt)}")
        ids = self.prompt(prompt, context) if isinstance(prompt, str) else as_ids(prompt)
        if not ids:
            raise IronValueError(f"the prompt must make at least one token, but {brief(prompt)} makes none")
        return _Prompt(ids, Dialect(), thinking=False)

    def _chat_prompt(
        self, messages: Any, context: int, toolset: Toolset, effort: str | None, given: Mapping[str, Any]
    ) -> _Prompt:
        dialect, variables = self.dialect, dict(given)
        if effort:
            variables = {"reasoning_effort": EFFORTS[effort], "enable_thinking": effort != "none"} | variables
        if toolset.offered and dialect.knows_tools:
            variables["tools"] = [tool.declaration() for tool in toolset.offered]
        ids = self.prompt(template_messages(messages, toolset, dialect), context, **variables)
        if not ids:
            raise IronValueError("the prompt must make at least one token, but the chat template makes none")
        if dialect.thoughts is None:
            return _Prompt(ids, dialect, thinking=False)
        opening, closing = dialect.thoughts.opening, dialect.thoughts.closing
        tail = self.tokenizer.decode(ids[-_TAIL_TOKENS:]).rstrip()
        thinking = tail.endswith(opening)
        # Where the template has no switch, the model is shown that it has finished thinking.
        if effort == "none" and thinking:
            return _Prompt(ids + self.tokenizer.encode(closing), dialect, thinking=False)
        if effort == "none" and dialect.thoughts is CHANNELS:
            ids += self.tokenizer.encode(opening + closing)
        may_think = dialect.knows_thoughts and effort != "none" and not tail.endswith(closing)
        return _Prompt(ids, dialect, thinking, may_think)

    def _thought_openers(self) -> list[int]:
        token = self.tokenizer.token_id(self.dialect.thoughts.opening) if self.dialect.thoughts else None
        return [] if token is None else [token]

    def _constraint(self, asked: _Prompt, toolset: Toolset, schema: Schema | None) -> "Constraint | None":
        is_needed = schema is not None or toolset.required or any(tool.strict for tool in toolset.allowed)
        # A model that was only told of the format in its prompt needs all the help that there is.
        is_helpful = toolset.allowed and not asked.dialect.knows_tools
        if not (is_needed or (is_helpful and importlib.util.find_spec("llguidance"))):
            return None
        from iron.llm.grammar import Constraint, token_trie

        if asked.dialect not in self._tries:
            markers = asked.dialect.marker_tokens(self.tokenizer, with_calls=True)
            self._tries[asked.dialect] = token_trie(self.tokenizer, self.vocabulary, self.ends, markers)
        dialect = asked.dialect
        # A model that does not think could stray into a thought, and would never close it.
        if not (asked.thinking or asked.may_think or dialect.thoughts is CHANNELS):
            dialect = replace(dialect, thoughts=None)
        return Constraint(self._tries[asked.dialect], dialect, toolset, schema, asked.thinking)

    def _echo(self, prompt: Any, ids: list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(ids)

    def _drafting(self, draft: Any) -> Callable[[DecoderState, list[int]], Drafter] | None:
        """Check `draft`, and return what makes the drafter of one answer."""
        if draft is None:
            return None
        if isinstance(draft, str) and draft == "lookup":
            return lambda _, prompt: LookupDrafter(prompt, self._pass_times)
        self.check_draft(draft)
        shared = min(self.vocabulary, draft.text.vocabulary)

        def new_drafter(state: DecoderState, prompt: list[int]) -> Drafter:
            by_model = self._draft_states.setdefault(state, {})
            if draft not in by_model:
                by_model[draft] = draft.new_state()
            return ModelDrafter(by_model[draft], prompt, shared, self._pass_times)

        return new_drafter

    def _check_tokens(self, owner: str, ids: list[int]) -> None:
        if ids and max(ids) >= self.vocabulary:
            raise IronValueError(f"{owner} has token {max(ids)}, but the model has only {self.vocabulary}")


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _top_logprobs(logprobs: int | None) -> int | None:
    """Count the likeliest tokens to report beside each chosen one. None asks for no logprobs at all."""
    if logprobs is None or logprobs is False:
        return None
    if logprobs is True:
        return 0
    check_number("logprobs", logprobs, 0, MAX_TOP_LOGPROBS, whole=True)
    return logprobs


def _as_schema(schema: Any) -> Schema | None:
    if schema is None:
        return None
    if hasattr(schema, "model_json_schema"):  # It is a pydantic model.
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise IronTypeError(f"schema must be a JSON schema, as a dict, but is {brief(schema)}")
    check_schema(dict(schema), "schema")
    return dict(schema)
