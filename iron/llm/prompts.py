"""From text or messages to the tokens of a prompt."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import warn
from iron.checkpoints.side_files import Template
from iron.errors import IronValueError
from iron.llm.template import Messages, plain_messages, render
from iron.llm.tokenizer import Tokenizer
from iron.llm.tokens import context_error

_READS_PARTS = re.compile(r"""\.text\b|['"]text['"]""")
_PROBE = "A probe."


class Prompter:
    """A prompter holds a model's tokenizer and chat template.

    `chat_template` replaces the model's own. It is a file, or a name such as "chatml".
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None = None,
        chat_template: str | os.PathLike[str] | None = None,
    ) -> None:
        self.tokenizer = tokenizer or Tokenizer(checkpoint)
        self._path, self._is_gguf = checkpoint.path, checkpoint.gguf is not None
        if chat_template is None:
            self.template = side_files.chat_template(checkpoint)
            self.tool_template = side_files.chat_template(checkpoint, "tool_use") or self.template
        else:
            self.template = self.tool_template = side_files.given_template(chat_template)
        self._wants_parts: dict[Template, bool] = {}

    @property
    def has_template(self) -> bool:
        return self.template is not None

    def render(self, messages: Messages, **variables: Any) -> str:
        """Put the conversation in the chat template, up to where the answer begins, as transformers does."""
        template = self.tool_template if variables.get("tools") else self.template
        if template is None:
            raise IronValueError(
                f"{self._path} has no chat template, so it takes text, but not messages; "
                "give one with --chat-template (chat_template= in Python)"
            )
        plain = plain_messages(messages)
        if template not in self._wants_parts:
            self._wants_parts[template] = self._takes_only_parts(template)
        return self._render(template, _as_parts(plain) if self._wants_parts[template] else plain, variables)

    def prompt(self, prompt: str | Messages, limit: int | None = None, **variables: Any) -> list[int]:
        """Tokenize messages in the chat template, or text behind the BOS that the model wants.

        Special tokens are recognized in text, but not in messages or variables, whose writer could forge a
        turn with them. A prompt of more than `limit` tokens is refused, and a huge one is never tokenized.
        """
        prefix = self.tokenizer.prefix
        if isinstance(prompt, str):
            text = prompt
            if self.tokenizer.suffix:
                warn(
                    f"{self._path}: the tokenizer puts an end token after each text (add_eos_token), "
                    "but a prompt gets none, so that it can be continued"
                )
        else:
            text = self.render(self._literal(plain_messages(prompt)), **self._literal(variables))
            if not self._is_gguf:  # llama.cpp adds BOS to a chat, but transformers leaves it to the template
                prefix = []
        if limit is not None and self.tokenizer.is_far_over(text, limit):
            raise context_error(f"the prompt has over {limit} tokens", limit)
        ids = self.tokenizer.encode(text)
        if ids[: len(prefix)] != prefix:
            ids = prefix + ids
        if limit is not None and len(ids) > limit:
            raise context_error(f"the prompt has {len(ids)} tokens", limit)
        return ids

    def _render(self, template: Template, messages: Messages, variables: Mapping[str, Any]) -> str:
        return render(template, {**self.tokenizer.named, **variables, "messages": messages})

    def _takes_only_parts(self, template: Template) -> bool:
        """Find whether the template drops a plain string, as those of some multimodal models do."""

        def keeps(messages: Messages) -> bool:
            with suppress(IronValueError):
                return _PROBE in self._render(template, messages, {})
            return False

        probe = [{"role": "user", "content": _PROBE}]
        return bool(_READS_PARTS.search(template.text)) and not keeps(probe) and keeps(_as_parts(probe))

    def _literal(self, value: Any) -> Any:
        """Copy some data, with the special tokens in each of its strings made plain text."""
        if isinstance(value, str):
            return self.tokenizer.literal(value)
        if isinstance(value, Mapping):
            return {self._literal(key): self._literal(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._literal(item) for item in value]
        return value


def _as_parts(messages: Messages) -> Messages:
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
