"""What the commands that run a language model share: their options, their input and their progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, TypeVar

import click

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli.options import DECODER_OPTIONS, ENGINE_OPTION, MODEL_OPTIONS, backend_option, target_option
from iron.cli.output import progress_bar
from iron.limits import MAX_PROMPT_CHARACTERS

if TYPE_CHECKING:
    from iron.llm import Model
    from iron.llm.decoding import DecoderState, LanguageModel

_Function = TypeVar("_Function", bound=Callable[..., Any])


def model_options(function: _Function) -> _Function:
    """Give a command the keywords of `engines.ModelLoader`. This goes below `click.command`."""
    options = (ENGINE_OPTION, *MODEL_OPTIONS, *DECODER_OPTIONS)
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
    with loading_progress(checkpoint, quantizes=not checkpoint) as progress:
        model = iron.llm.load(checkpoint, progress=progress, **options)
    announce(model)
    return model


def announce(model: "LanguageModel") -> None:
    click.echo(f"Weights: {model.weights}", err=True)


@contextmanager
def loading_progress(checkpoint: Checkpoint, quantizes: bool) -> Iterator[Callable[[int, int], None]]:
    with progress_bar() as bar:
        if bar.disable:
            click.echo(f"Loading {checkpoint.path}", err=True)
        task = bar.add_task("Quantizing layers" if quantizes else "Loading layers", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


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
