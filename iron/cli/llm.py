"""What the commands that run `iron.llm` share: their options, and loading behind a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli.options import DECODER_OPTIONS, QUANTIZE_OPTION, backend_option, target_option
from iron.cli.output import progress_bar

if TYPE_CHECKING:
    from iron.llm import Model, State

_Command = TypeVar("_Command", bound=Callable[..., Any])


def model_options(command: _Command) -> _Command:
    """The keywords of `load`. It goes below `click.command`."""
    vars(command).setdefault("__click_params__", []).extend((QUANTIZE_OPTION, *DECODER_OPTIONS)[::-1])
    return backend_option(target_option(command))


def load(
    source: str | Checkpoint, *, revision: str | None = None, needs_device: bool = True, **options: Any
) -> "Model":
    import iron.llm

    if needs_device:  # a missing NPU is reported before any download
        get_backend(options.get("backend"), options.get("target"))
    checkpoint = source if isinstance(source, Checkpoint) else load_weights(source, revision=revision)
    with progress_bar() as bar:
        if bar.disable:
            click.echo(f"Loading {checkpoint.path}", err=True)
        task = bar.add_task("Loading layers" if checkpoint else "Quantizing layers", total=None)
        return iron.llm.load(
            checkpoint, progress=lambda done, total: bar.update(task, completed=done, total=total), **options
        )


@contextmanager
def prompt_progress(state: "State") -> Iterator[None]:
    """A bar for as long as the state reads a long prompt."""
    bar = progress_bar()
    task = bar.add_task("Reading the prompt", total=None)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if not bar.disable:
            (bar.start if done < total else bar.stop)()

    state.progress = show
    try:
        yield
    finally:
        state.progress = None
        if bar.live.is_started:
            bar.stop()
