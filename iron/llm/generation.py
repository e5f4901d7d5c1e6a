"""From a prompt and its settings to an answer that is ready to run."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief
from iron.errors import IronTypeError, IronValueError
from iron.llm.decoding import DecoderState, Generation
from iron.llm.prompts import Prompter
from iron.llm.sampling import Sampler, check_number, model_sampling
from iron.llm.stream import TextStream
from iron.llm.tokenizer import Tokenizer
from iron.llm.tokens import as_ids, context_error

if TYPE_CHECKING:
    from iron.llm.template import Messages


class Generator(Prompter):
    """All that a model's files say about text. It keeps no state, so one serves any number of answers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: int,
        tokenizer: Tokenizer | None = None,
        chat_template: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(checkpoint, tokenizer, chat_template)
        self.sampling = model_sampling(checkpoint)
        self.stops = side_files.stop_strings(checkpoint)
        self.ends = side_files.end_tokens(checkpoint, self.tokenizer.token_id, self.template)
        if (end := self.tokenizer.token_id(self.tokenizer.named.get("eos_token", ""))) is not None:
            self.ends |= {end}  # the tokenizer's default, where no file names one
        self._vocabulary = vocabulary

    def generate(
        self,
        state: DecoderState,
        prompt: "str | Messages | Sequence[int]",
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        fit: bool = False,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Generation:
        """Check everything at once. The state is not touched until the answer is iterated.

        `settings` are the fields of `Sampling`, where None is the model's own. `stop` adds to the model's
        stop strings. An answer that fills the context ends in a ContextError or, with `fit`, as if at
        `max_tokens`. `variables` go to the chat template.
        """
        sampling = self.sampling.overridden(**settings)
        self._check_tokens("logit_bias", list(sampling.logit_bias))
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 1, whole=True)
        stops = self.stops + side_files.as_stop_strings(stop, "stop")
        ids = self._prompt_ids(prompt, state.context, variables or {})
        if fit:
            max_tokens = min(max_tokens or state.context, state.context - len(ids))
        continues = not _is_chat(prompt) and any(token not in self.tokenizer.special for token in ids)
        stream = TextStream(self.tokenizer, stops, continues)
        return Generation(state, ids, Sampler(sampling, ids), stream, self.ends, max_tokens)

    def _prompt_ids(self, prompt: Any, context: int, variables: Mapping[str, Any]) -> list[int]:
        if not isinstance(prompt, str | list | tuple | np.ndarray):
            raise IronTypeError(f"the prompt must be text, or a list of messages, but is {brief(prompt)}")
        given: Any = prompt
        if isinstance(prompt, str) or _is_chat(prompt):
            ids = self.prompt(given, context, **variables)
        else:
            ids = as_ids(given)
        if not ids:
            raise IronValueError(f"the prompt must make at least one token, but {brief(prompt)} makes none")
        self._check_tokens("the prompt", ids)
        if len(ids) >= context:
            raise context_error(f"the prompt has {len(ids)} tokens", context)
        return ids

    def _check_tokens(self, owner: str, ids: list[int]) -> None:
        if ids and max(ids) >= self._vocabulary:
            raise IronValueError(f"{owner} has token {max(ids)}, but the model has only {self._vocabulary}")


def _is_chat(prompt: Any) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], Mapping)
