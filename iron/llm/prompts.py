"""From text or messages to the tokens of a prompt."""

from typing import TYPE_CHECKING, Any

from iron.checkpoints import Checkpoint, side_files
from iron.errors import IronValueError
from iron.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from iron.llm.template import ChatTemplate, Messages


class Prompter:
    """A model's tokenizer and chat template."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None = None) -> None:
        self.tokenizer = tokenizer or Tokenizer(checkpoint)
        self._path = checkpoint.path
        self._source = side_files.chat_template(checkpoint)
        self._template: ChatTemplate | None = None

    @property
    def has_template(self) -> bool:
        return self._source is not None

    def render(self, messages: "Messages", **variables: Any) -> str:
        """The conversation in the chat template, as transformers gives it with the generation prompt."""
        from iron.llm.template import ChatTemplate, plain_messages  # a raw prompt need not wait for Jinja

        if self._source is None:
            raise IronValueError(f"{self._path} has no chat template, so it takes text, but not messages")
        self._template = self._template or ChatTemplate(self._source, self.tokenizer.named)
        return self._template.render(plain_messages(messages), **variables)

    def prompt(self, prompt: "str | Messages", **variables: Any) -> list[int]:
        """The tokens of messages in the chat template, or of text behind the BOS that the model wants.

        Special tokens are recognized in text, but not in messages, whose writer could forge a turn with them.
        """
        if isinstance(prompt, str):
            ids, prefix = self.tokenizer.encode(prompt), self.tokenizer.prefix
            return ids if ids[: len(prefix)] == prefix else prefix + ids
        from iron.llm.template import plain_messages

        messages = [
            message | {key: self.tokenizer.literal(message[key]) for key in ("role", "content")}
            for message in plain_messages(prompt)
        ]
        return self.tokenizer.encode(self.render(messages, **variables))
