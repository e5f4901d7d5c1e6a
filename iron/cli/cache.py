"""`iron cache`: inspect, fill or empty the build cache."""

from dataclasses import asdict
from pathlib import Path

import click
from rich.filesize import decimal

from iron.backends.cache import cache_dir, clear, entries, export, import_bundle, verify
from iron.backends.npu.remembered import BUILD_FAULT
from iron.cli.options import json_option
from iron.cli.output import counted, print_json, print_table

_LABEL_WIDTH = 44


def _shortened(label: str) -> str:
    """A kernel's label lists all its macros, and one long label would widen every row."""
    label = label.replace(" IRON_", " ")
    return label if len(label) <= _LABEL_WIDTH else f"{label[: _LABEL_WIDTH - 3]}..."


def _entries(number: int) -> str:
    return counted(number, "entry", "entries")


@click.group()
def cache() -> None:
    """Inspect, fill or empty the build cache. IRON_CACHE_DIR moves it."""


@cache.command()
def path() -> None:
    """Print the cache's folder."""
    click.echo(cache_dir())


@cache.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the entries. --json has their labels in full."""
    found = entries()
    if as_json:
        return print_json([asdict(entry) for entry in found])
    if found:
        rows = ((each.kind, _shortened(each.label), decimal(each.nbytes), each.path.name) for each in found)
        print_table(("Kind", "What", "Size", "Folder"), rows, right=("Size",))
    click.echo(f"{_entries(len(found))}, {decimal(sum(e.nbytes for e in found))}, in {cache_dir()}")


@cache.command("verify")
@json_option
def verify_(as_json: bool) -> None:
    """Check every entry's checksums. Exits with 1 if any is damaged."""
    total, damaged = len(entries()), verify()
    if as_json:
        problems = [{"path": entry.path, "problem": problem} for entry, problem in damaged.items()]
        print_json({"entries": total, "damaged": problems})
    else:
        for entry, problem in damaged.items():
            click.echo(f"{entry.path.name}: {problem}")
        advice = " A damaged entry is rebuilt when next needed, or can be imported again." if damaged else ""
        click.echo(f"{_entries(total)}, {len(damaged)} damaged.{advice}")
    if damaged:
        raise SystemExit(1)


@cache.command("clear")
@json_option
def clear_(as_json: bool) -> None:
    """Remove every entry. Other files in the folder stay."""
    removed = clear()
    if as_json:
        return print_json({"removed": removed})
    click.echo(f"Removed {_entries(removed)} from {cache_dir()}")


@cache.command("export")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@json_option
def export_(folder: Path, as_json: bool) -> None:
    """Write all the NPU images in the cache as a bundle, such as those of a program's `.compile`."""
    images = [entry for entry in entries() if entry.kind in ("npu-xclbin", "npu-toolchain", BUILD_FAULT)]
    if not any(entry.kind == "npu-xclbin" for entry in images):
        raise click.ClickException(f"the cache {cache_dir()} has no NPU image; `iron compile` builds some.")
    written = export(images, folder)
    if as_json:
        return print_json([asdict(entry) for entry in written])
    click.echo(f"Wrote {_entries(len(written))} to {folder}, for `iron cache import`")


@cache.command("import")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@json_option
def import_(folder: Path, as_json: bool) -> None:
    """Copy in a bundle made by `iron compile --output`."""
    found = import_bundle(folder)
    if as_json:
        return print_json([asdict(entry) for entry in found])
    click.echo(f"Imported {_entries(len(found))} into {cache_dir()}")
