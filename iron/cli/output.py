"""Reports go to standard output, and progress to standard error. No text is read as rich markup."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from iron.backends.parallel import watching

_UNWRAPPED = 1000  # In a file or a pipe, a row stays on one line.


def console(stderr: bool = False) -> Console:
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = _UNWRAPPED
    return result


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2, default=str, allow_nan=False))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Sequence[str] = ()
) -> None:
    """The columns named in `right` are aligned to the right. The first is never wrapped."""
    columns = (Column(h, justify="right" if h in right else "left", overflow="fold") for h in headers)
    table = Table(*columns, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    terminal = console()
    with terminal.capture() as capture:
        terminal.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()), color=True)


def progress_bar() -> Progress:
    """Make a bar that shows only on a terminal, and leaves nothing behind."""
    terminal = console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        disable=not terminal.is_terminal,
    )


@contextmanager
def progress(description: str, is_timed: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Show a bar, and give the function that moves it: `show(done, total)`."""
    bar = progress_bar()
    bar.live.auto_refresh = not is_timed  # Its thread would compete with what is timed.
    with bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=is_timed)


@contextmanager
def build_progress(description: str = "Preparing") -> Iterator[None]:
    """Show how far the NPU's builds and trials are. In a file or a pipe, each stage gets one line."""
    told: set[str] = set()
    with progress_bar() as bar:
        task = bar.add_task(description, total=None)

        def show(what: str, done: int, total: int) -> None:
            bar.update(task, description=what, completed=done, total=total)
            if bar.disable and what not in told:
                click.echo(what, err=True)
            told.add(what)

        with watching(show):
            yield


@contextmanager
def announcements() -> Iterator[Callable[[str], None]]:
    """Show what is being timed, and give the function that names it."""
    bar = progress_bar()
    bar.live.auto_refresh = False
    with bar:
        task = bar.add_task("", total=None)
        yield lambda text: bar.update(task, description=text, advance=1, refresh=True)


def counted(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
