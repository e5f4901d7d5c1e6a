"""What the commands that run a language model share: their options, their input and their progress bars."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any, TypeVar

import click

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli.options import DECODER_OPTIONS, ENGINE_OPTION, MODEL_OPTIONS, backend_option, target_option
from iron.cli.output import build_progress, progress, progress_bar
from iron.limits import MAX_PROMPT_CHARACTERS

if TYPE_CHECKING:
    from iron.llm import Model
    from iron.llm.protocols import DecoderState, LanguageModel
    from iron.llm.reading import Piece

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TEXT_OPTIONS = (
    click.Option(
        ["--chat-template"],
        metavar="FILE",
        help="A Jinja file, or a name such as chatml, for the model's own.",
    ),
    click.Option(
        ["--draft"],
        default="lookup",
        show_default=True,
        metavar="lookup|none|MODEL",
        help="What guesses tokens ahead: earlier text, nothing, or a smaller model. The text is the same.",
    ),
)
effort_option = click.option(
    "--reasoning-effort",
    type=click.Choice(["none", "low", "medium", "high"]),
    help="How much it should think.",
)
_PREPARING = "Preparing kernels, which the first run must build"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # With these, a model could command the terminal.


def model_options(function: _Function) -> _Function:
    """Give a command the keywords of `engines.ModelLoader`. This goes below `click.command`."""
    options = (ENGINE_OPTION, *MODEL_OPTIONS, *DECODER_OPTIONS, *_TEXT_OPTIONS)
    vars(function).setdefault("__click_params__", []).extend(reversed(options))
    return backend_option(target_option(function))


def load(
    source: str | Checkpoint, *, revision: str | None = None, needs_device: bool = True, **options: Any
) -> "Model":
    """Call `iron.llm.load` behind a progress bar, and say what the weights have become."""
    import iron.llm

    if needs_device:  # A missing NPU is reported before any download.
        get_backend(options.get("backend"), options.get("target"))
    checkpoint = source if isinstance(source, Checkpoint) else load_weights(source, revision=revision)
    with loading_progress(checkpoint, quantizes=not checkpoint) as show:
        model = iron.llm.load(checkpoint, progress=show, **options)
    announce(model)
    return model


def warm_up(model: "LanguageModel") -> None:
    with build_progress(_PREPARING):
        model.warm_up()


def begun(pieces: Iterator["Piece"]) -> Iterator["Piece"]:
    """Await the first piece behind a progress bar, since it may need kernels that are not built."""
    with build_progress(_PREPARING):
        first = list(islice(pieces, 1))
    return chain(first, pieces)


def print_answer(pieces: Iterable["Piece"], verbatim: bool = False) -> None:
    """Print the text on standard output, and any thinking dimmed on standard error."""
    in_thought = False
    try:
        for piece in pieces:
            if in_thought and piece.kind != "thinking":
                click.echo("\n", err=True)
            in_thought = piece.kind == "thinking"
            if in_thought:
                click.secho(_CONTROLS.sub("", piece.text), nl=False, err=True, dim=True)
            else:
                click.echo(piece.text if verbatim else _CONTROLS.sub("", piece.text), nl=False)
    finally:
        click.echo()


def announce(model: "LanguageModel") -> None:
    click.echo(f"Weights: {model.weights}", err=True)


def loading_progress(
    checkpoint: Checkpoint, quantizes: bool
) -> AbstractContextManager[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        click.echo(f"Loading {checkpoint.path}", err=True)
    return progress("Quantizing layers" if quantizes else "Loading layers")


@contextmanager
def prompt_progress(state: "DecoderState") -> Iterator[None]:
    """Show a bar for as long as the state reads a long prompt."""
    bar = progress_bar()
    task = bar.add_task("Reading the prompt", total=None)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if bar.disable:
            return
        if done < total:
            bar.start()
        else:
            bar.stop()

    state.progress = show
    try:
        yield
    finally:
        state.progress = None
        if bar.live.is_started:
            bar.stop()


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def piped_text() -> str:
    """Read standard input as a shell's `"$(cat file)"` would, but for a BOM and Windows' line ends."""
    return _read(_stdin().read).rstrip("\n")


def piped_lines() -> Iterator[str]:
    stream = _stdin()
    return iter(lambda: _read(stream.readline), "")


def _stdin() -> IO[str]:
    if sys.stdin is None:
        raise click.UsageError("standard input is closed, so there is no prompt to read.")
    return click.open_file("-", encoding="utf-8-sig")


def _read(read: Callable[[int], str]) -> str:
    advice = "save the prompt as UTF-8."
    try:
        text = read(MAX_PROMPT_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise click.UsageError(f"standard input is not UTF-8 ({error}); {advice}") from None
    if "\0" in text:
        raise click.UsageError(f"standard input is not UTF-8 text, as it has zero bytes; {advice}")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise click.UsageError(f"a prompt on standard input may have {MAX_PROMPT_CHARACTERS:,} characters.")
    return text
