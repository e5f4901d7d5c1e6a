"""`iron chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import click

from iron.cli import llm
from iron.cli.engines import ModelLoader
from iron.cli.output import counted
from iron.errors import IronError, IronValueError
from iron.llm.conversation import Conversation
from iron.llm.sampling import Sampling

_HELP = """\
/clear        Start afresh, with the same system message
/system TEXT  Start afresh, with this system message, or with none
/exit         Leave, as Ctrl-D does
Ctrl-C stops an answer."""


@click.command()
@click.argument("model")
@click.option("--system", help="A system message.")
@click.option("-n", "--max-new-tokens", type=click.IntRange(min=1), help="End each answer after this many.")
@click.option("--temperature", type=float, help="0 always takes the likeliest token. [default: the model's]")
@click.option("--seed", type=int, help="Make sampling repeatable.")
@llm.effort_option
@llm.model_options
def chat(
    model: str,
    system: str | None,
    max_new_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    reasoning_effort: str | None,
    **loading: Any,
) -> None:
    """Chat with a language model.

    MODEL is a folder, a GGUF file or a Hugging Face id. Ctrl-C stops an answer, /clear starts afresh, and
    Ctrl-D leaves.

    \b
    Example:
      iron chat HuggingFaceTB/SmolLM2-135M-Instruct
    """
    settings: dict[str, Any] = {"temperature": temperature, "seed": seed}
    Sampling().overridden(**settings)  # A mistake is reported before any download.
    lines = _typed_lines() if llm.stdin_is_terminal() else llm.piped_lines()
    loader = ModelLoader(model, **loading)
    if not loader.text.has_template:
        raise IronValueError(
            f"{model} has no chat template; give one with --chat-template, or continue a text with "
            "`iron generate`"
        )
    state = loader.load(for_many_answers=True).new_state()
    settings |= {
        "max_tokens": max_new_tokens,
        "reasoning_effort": reasoning_effort,
        "draft": loader.load_draft(),
    }
    with llm.prompt_progress(state):
        converse(Conversation(loader.text, state, system, **settings), lines)


def converse(conversation: Conversation, lines: Iterator[str]) -> None:
    """Answer each line, until /exit or the end. A script learns of a failure from the exit status."""
    failed = False
    for line in filter(None, map(str.strip, lines)):
        command, *argument = line.split(maxsplit=1)
        if line in ("/exit", "/quit", "/bye"):
            break
        if line in ("/help", "/?"):
            _note(_HELP)
        elif line in ("/clear", "/reset", "/new") or command == "/system":
            if command == "/system":
                conversation.system = "".join(argument)
            conversation.turns.clear()
            _note("Starting afresh.")
        elif re.fullmatch(r"/\w*", line):
            _note(f"{line} is not a command.\n{_HELP}")
            failed = True
        elif not _answer(conversation, line):
            failed = True
    if failed and not llm.stdin_is_terminal():
        sys.exit(1)


def _answer(conversation: Conversation, question: str) -> bool:
    """Print the answer, and say whether it succeeded. The conversation goes on after any error."""
    ending, succeeded = "", True
    try:
        with contextlib.closing(conversation.ask(question)) as pieces:
            llm.print_answer(pieces)
    except KeyboardInterrupt:
        ending = "Stopped."
    except IronError as error:
        ending, succeeded = f"Error: {error}", False
    if conversation.dropped:
        _note(
            f"The context is full, so the oldest {counted(conversation.dropped, 'turn')} had to be dropped."
        )
    if ending:
        _note(ending)
    return succeeded


def _note(text: str) -> None:
    click.secho(text, err=True, dim=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # A Python can be built without it.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    _note("Type a message, or /help.")
    while True:
        try:
            yield input(">>> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            _note("\nCtrl-D or /exit leaves.")
        except EOFError:
            click.echo(err=True)
            return
