"""`iron chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import click

from iron.cli import llm
from iron.cli.output import counted
from iron.errors import ContextError, IronValueError
from iron.llm.generation import Generator, State
from iron.llm.sampling import Sampling
from iron.llm.tokens import context_error

_HELP = """\
/clear        Start afresh, with the same system message
/system TEXT  Start afresh, with this system message, or with none
/exit         Leave, as Ctrl-D does
Ctrl-C stops an answer."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with which a model could command the terminal


@click.command()
@click.argument("model")
@click.option("--system", help="A system message.")
@click.option("-n", "--max-new-tokens", type=click.IntRange(min=1), help="End each answer after this many.")
@click.option("--temperature", type=float, help="0 always takes the likeliest token. [default: the model's]")
@click.option("--seed", type=int, help="Make sampling repeatable.")
@llm.model_options
def chat(
    model: str,
    system: str | None,
    max_new_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **loading: Any,
) -> None:
    """Chat with a language model.

    MODEL is a folder, a GGUF file or a Hugging Face id. Ctrl-C stops an answer, /clear starts afresh, and
    Ctrl-D leaves.

    \b
    Example:
      iron chat HuggingFaceTB/SmolLM2-135M-Instruct
    """
    Sampling().overridden(temperature=temperature, seed=seed)  # a mistake is reported before any download
    loaded = llm.load(model, **loading)
    if not loaded.text.has_template:
        raise IronValueError(f"{model} has no chat template; `iron generate` can continue a text with it")
    state = loaded.new_state()
    with llm.prompt_progress(state):
        converse(Conversation(loaded.text, state, system, max_new_tokens, temperature=temperature, seed=seed))


def _note(text: str) -> None:
    click.secho(text, err=True, dim=True)


class Conversation:
    """`options` go to `Generator.generate`."""

    def __init__(
        self, text: Generator, state: State, system: str | None, max_tokens: int | None = None, **options: Any
    ) -> None:
        self.system = system
        self.turns: list[tuple[str, str]] = []
        self._text, self._state, self._max_tokens, self._options = text, state, max_tokens, options

    def answer(self, question: str) -> None:
        """Prints it. As much as was printed is remembered, however it ends."""
        shown, held, ending = "", len(self.turns), ""
        try:
            for piece in self._pieces(question):
                shown += piece
                click.echo(_CONTROLS.sub("", piece), nl=False)
        except KeyboardInterrupt:
            ending = "Stopped."
        except ContextError as error:
            ending = f"Error: {error}"
        finally:
            click.echo()
            if dropped := held - len(self.turns):
                _note(f"The context is full, so the oldest {counted(dropped, 'turn')} had to be dropped.")
            if shown:
                self.turns.append((question, shown))
        if ending:
            _note(ending)

    def _pieces(self, question: str) -> Iterator[str]:
        said: list[int] = []
        while True:
            left = self._max_tokens and self._max_tokens - len(said)
            prompt = self._fitted(question, said)
            answer = self._text.generate(self._state, prompt, max_tokens=left, **self._options)
            try:
                yield from answer
                return
            except ContextError:
                if not self.turns:
                    raise
            # The answer goes on once there is room, from its last whole character.
            said += answer.ids
            while self._text.tokenizer.decode(said).endswith("\ufffd"):
                said.pop()

    def _fitted(self, question: str, said: list[int]) -> Any:
        """The prompt, once enough turns are dropped. After a drop all is fed again, so it frees a quarter."""
        context = self._state.context

        def tokens(first: int) -> list[int]:
            return self._text.prompt(self._messages(first, question)) + said

        if said or len(tokens(0)) >= context:
            if (least := len(tokens(len(self.turns)))) >= context:
                raise context_error(f"the message alone makes {least} tokens", context)
            fits = (first for first in range(1, len(self.turns)) if len(tokens(first)) <= context * 3 // 4)
            del self.turns[: next(fits, len(self.turns))]
        return tokens(0) if said else self._messages(0, question)

    def _messages(self, first: int, question: str) -> list[dict[str, str]]:
        spoken = [("system", self.system)] if self.system else []
        for asked, answered in self.turns[first:]:
            spoken += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in [*spoken, ("user", question)]]


def converse(conversation: Conversation) -> None:
    """Until /exit, or the end of the input."""
    for line in _lines():
        command, *rest = line.split(maxsplit=1)
        if line in ("/exit", "/quit", "/bye"):
            return
        if line in ("/clear", "/reset", "/new") or command == "/system":
            if command == "/system":
                conversation.system = "".join(rest)
            conversation.turns.clear()
            _note("Starting afresh.")
        elif re.fullmatch(r"/(\w*|\?)", line):
            _note(_HELP if line in ("/help", "/?") else f"{line} is not a command.\n{_HELP}")
        else:
            try:
                conversation.answer(line)
            except IronValueError as error:
                _note(f"Error: {error}")


def _lines() -> Iterator[str]:
    """None is blank."""
    if not sys.stdin.isatty():
        lines = (line.decode("utf-8-sig", "surrogateescape").strip() for line in sys.stdin.buffer)
        yield from filter(None, lines)
        return
    with contextlib.suppress(ImportError):  # a Python can be built without it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    _note("Type a message, or /help.")
    while True:
        try:
            if line := input(">>> " if sys.stdout.isatty() else "").strip():
                yield line
        except KeyboardInterrupt:
            _note("\nCtrl-D or /exit leaves.")
        except EOFError:
            click.echo(err=True)
            return
