"""`iron compile`: build images ahead of time."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from iron.backends import default_target, get_builder, npu_backend
from iron.backends.cache import cache_dir, export
from iron.backends.npu import MissingBuildError
from iron.backends.npu.build import design_entries
from iron.backends.npu.remembered import BUILD_FAULT, recall
from iron.backends.npu.toolchain import find_toolchain
from iron.backends.parallel import build_all
from iron.cli import engines
from iron.cli.operators import OperatorCommand, OperatorType, flag, make_example
from iron.cli.options import (
    DECODER_OPTIONS,
    ENGINE_OPTION,
    MODEL_OPTIONS,
    jobs_option,
    json_option,
    target_option,
)
from iron.cli.output import build_progress, counted, print_json, print_table, progress
from iron.cli.report import image_sizes
from iron.dataflow import Design, Image, image_mlir
from iron.operators import OPERATORS, Operator
from iron.testing.grid import SELFTEST_SHAPE

_SOURCES = (
    click.Option(["--all", "everything"], is_flag=True, help="Every case of every operator."),
    click.Option(
        ["--model"], metavar="CHECKPOINT", help="All that a model needs: a folder, a GGUF file or a Hub id."
    ),
    ENGINE_OPTION,
)


@click.command("compile", cls=OperatorCommand, otherwise=(*_SOURCES, *MODEL_OPTIONS, *DECODER_OPTIONS))
@click.argument("operator", type=OperatorType(), required=False)
@target_option
@click.option(
    "--backend",
    type=click.Choice(["npu", "cpu", "sim"]),
    default="npu",
    show_default=True,
    help="What to build for.",
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also write a bundle for `iron cache import`.",
)
@click.option("--dry-run", is_flag=True, help="List the images, and build nothing.")
@jobs_option
@json_option
def compile_(
    operator: type[Operator] | None,
    target: str | None,
    backend: str,
    output: Path | None,
    dry_run: bool,
    jobs: int | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Build one OPERATOR, --all of them, or a --model, into the cache. It needs no NPU.

    `iron compile OPERATOR --help` shows the options of an operator.

    \b
    Examples:
      iron compile weight_only_matmul --target npu2 --shape 4096x4096
      iron compile --model ./my-gptq-model --target npu1 --output bundle
    """
    if output and backend != "npu":
        raise click.UsageError(f"--output is for npu: {backend} builds suit only the machine that made them.")
    start, target = time.perf_counter(), target or default_target()
    if dry_run:
        return _list(_designs(operator, target, dict(values)), as_json)

    def needed() -> list[Design]:
        found = _designs(operator, target, dict(values))
        return _images_first([design for each in found.values() for design in each])

    exported, lost = [], None
    if backend == "npu":
        designs, built, lost = _build_for_npu(target, needed, jobs)
        exported = export(built, output) if output else []
    else:
        designs = needed()
        with progress("Building") as show:
            build_all(get_builder(backend, target).compile, designs, show, jobs)
    images, seconds = len({design.image for design in designs}), time.perf_counter() - start

    if as_json:
        sizes = image_sizes(design.image for design in designs) if backend == "npu" else []
        report = {"backend": backend, "target": target, "images": images, "designs": len(designs)}
        bundle = {"path": output, "entries": len(exported)} if output else None
        print_json(
            {**report, "seconds": round(seconds, 2), "cache": cache_dir(), "bundle": bundle, "sizes": sizes}
        )
    else:
        click.echo(
            f"{counted(images, 'image')} {'is' if images == 1 else 'are'} ready for {target} on {backend}, "
            f"in {cache_dir()} ({seconds:.1f} s)"
        )
        if output:
            wrote = counted(len(exported), "entry", "entries")
            click.echo(f"Wrote {wrote} to {output}, for `iron cache import`")
    if lost:
        raise click.ClickException(lost)


def _designs(operator: type[Operator] | None, target: str, values: dict[str, Any]) -> dict[str, list[Design]]:
    """Map each thing that was asked for to the designs that it needs."""
    if operator:
        op, inputs = make_example(operator, values, backend="npu", target=target)
        return {op.name: op.all_designs(*inputs)}
    everything, model = values.pop("everything"), values.pop("model")
    if everything == (model is not None):
        raise click.UsageError("give exactly one of OPERATOR, --all and --model.")
    if model is not None:
        return {model: engines.model_designs(model, target, both=True, **values)}
    for name in values:
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{flag(name)} does not go with --all.")
    needed = {}
    for each in OPERATORS.values():
        for case in each.cases:
            op = each(**case.options, backend="npu", target=target)
            needed[f"{op.name}, {case.label}"] = op.all_designs(*op.example(SELFTEST_SHAPE, **case.variant))
    return needed


def _list(needed: dict[str, list[Design]], as_json: bool) -> None:
    """Many images share a name, so each is shown with a digest, and the first thing that needs it."""
    first_users: dict[Image, str] = {}
    for user, designs in needed.items():
        for design in designs:
            first_users.setdefault(design.image, user)
    rows: dict[str, dict[str, Any]] = {}
    for image, user in first_users.items():
        digest = hashlib.sha256(image_mlir(image).encode()).hexdigest()[:8]
        about = {"image": image.name, "id": digest, "target": image.device.target}
        is_built = npu_backend().find_build(image) is not None
        rows.setdefault(digest, about | {"cores": len(image.workers), "built": is_built, "for": user})
    if as_json:
        return print_json(list(rows.values()))
    cells = (
        (r["image"], r["id"], r["target"], str(r["cores"]), "yes" if r["built"] else "no", r["for"])
        for r in rows.values()
    )
    print_table(("Image", "Id", "Target", "Cores", "Built", "For"), cells, right=("Cores",))


def _images_first(designs: list[Design]) -> list[Design]:
    """One design of each image leads, so that no job idles while another builds the image that they share."""
    leaders: dict[Image, Design] = {}
    for design in designs:
        leaders.setdefault(design.image, design)
    return list(dict.fromkeys((*leaders.values(), *designs)))


def _build_for_npu(
    target: str, needed: Callable[[], list[Design]], jobs: int | None
) -> tuple[list[Design], list[Path], str | None]:
    """Return the designs, the entries that a bundle of them needs, and in words what is left to cpu."""
    try:
        with build_progress():
            designs, concessions = npu_backend().build_ahead(target, needed, jobs)
    except MissingBuildError:
        raise click.ClickException(f"cannot build for the NPU: {find_toolchain()}.") from None
    firsts = {design.image: design for design in designs}
    entries = [e for image, d in firsts.items() for e in design_entries(d, concessions.modes(image))]
    # The other machine must give up the same, to ask for the same images.
    entries += [entry for entry in recall(target).values() if BUILD_FAULT in entry.name]
    if not concessions.moved:
        npu_backend().ladder(target).report(concessions)
        return designs, entries, None
    why = next(iter(concessions.moved.values())).why
    lost = f"{', '.join(concessions.moved)} cannot be built for the NPU, and would run on cpu, since {why}"
    if not designs:
        raise click.ClickException(lost)
    return designs, entries, lost
