"""Operators on the command line. Their options come from the registry, so a new one needs no code here."""

import inspect
import re
from collections.abc import Callable
from typing import Any, get_args

import click
from click.shell_completion import CompletionItem

from iron.errors import IronError
from iron.limits import MAX_ELEMENTS
from iron.operators import OPERATORS, Operator, find_operator
from iron.testing.grid import SELFTEST_SHAPE
from iron.testing.point import shape_text

_TILING = {
    "num_aie_columns": "Columns of the array to use.",
    "num_channels": "Cores a column.",
    "tile_size": "Elements a kernel call.",
}
_NAMED = "iron.operator"


class OperatorType(click.ParamType):
    name = "operator"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> type[Operator]:
        return find_operator(value) or self.fail(
            f"expected one of {', '.join(OPERATORS)}, but got {value!r}.", param, ctx
        )

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(name) for name in OPERATORS if name.startswith(incomplete.lower())]


class ShapeType(click.ParamType):
    name = "RxC"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, int]:
        if not (match := re.fullmatch(r"0*([1-9][0-9]{0,19})[xX]0*([1-9][0-9]{0,19})", value)):
            self.fail(f"expected two positive sizes such as 4096x1024, but got {value!r}.", param, ctx)
        rows, columns = map(int, match.groups())
        if rows * columns > MAX_ELEMENTS:
            self.fail(f"expected at most {MAX_ELEMENTS:,} elements, but got {rows * columns:,}.", param, ctx)
        return rows, columns


def flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _defaults(function: Callable[..., Any], fallback: dict[str, Any], *skipped: str) -> dict[str, Any]:
    defaults = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in skipped and parameter.kind is not parameter.VAR_KEYWORD:
            is_required = parameter.default is parameter.empty
            defaults[name] = fallback.get(name) if is_required else parameter.default
    return defaults


def constructor_options(operator: type[Operator]) -> dict[str, Any]:
    """Map each option to its default. One that the constructor requires takes its value in the first case."""
    return _defaults(operator, operator.cases[0].options, "backend", "target", *_TILING)


def variant_options(operator: type[Operator]) -> dict[str, Any]:
    return _defaults(operator.example, operator.cases[0].variant, "self", "shape", "seed")


def _optional_type(operator: type[Operator], name: str) -> type:
    """An option is a number where its annotation is such as `int | None`, and else it is text."""
    functions = (operator, operator.example)
    parameters = (inspect.signature(f).parameters.get(name) for f in functions)
    kinds = [kind for p in parameters if p for kind in get_args(p.annotation)]
    return next((kind for kind in (float, int) if kind in kinds), str)


def _options(operator: type[Operator]) -> list[click.Parameter]:
    def option(name: str, default: Any, about: str, alias: str | None = None) -> click.Option:
        # With its type given, a bool takes true or false rather than being a flag.
        kind = _optional_type(operator, name) if default is None else type(default)
        return click.Option([flag(alias or name)], type=kind, default=default, show_default=True, help=about)

    constructor, variant = constructor_options(operator), variant_options(operator)
    return [
        *(
            option(name, value, f"Option of {operator.__name__}.", operator.flag_names.get(name))
            for name, value in constructor.items()
        ),
        *(option(name, value, "Describes the inputs.") for name, value in variant.items()),
        click.Option(
            ["--shape"],
            type=ShapeType(),
            default=shape_text(SELFTEST_SHAPE),
            show_default=True,
            help="Rows and columns of the input; NxK of a weight.",
        ),
        *(click.Option([flag(name)], type=int, help=about) for name, about in _TILING.items()),
    ]


class OperatorCommand(click.Command):
    """A command that gains the options of the operator among its arguments.

    `otherwise` are the options that it has only when no operator is named.
    """

    def __init__(self, *args: Any, otherwise: tuple[click.Option, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._otherwise = list(otherwise)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (word := self._first_argument(ctx, args)) is not None:
            if operator := find_operator(word):
                ctx.meta[_NAMED] = _options(operator)
            elif not ctx.resilient_parsing:  # or a misspelt name would be blamed on its options
                OperatorType().convert(word, self.params[0], ctx)
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*ctx.meta.get(_NAMED, self._otherwise), *super().get_params(ctx)]

    def _first_argument(self, ctx: click.Context, args: list[str]) -> str | None:
        flags = {name for p in self.get_params(ctx) if getattr(p, "is_flag", False) for name in p.opts}
        words = iter(args)
        for word in words:
            if not word.startswith("-"):
                return word
            if word not in flags and re.fullmatch(r"--[^=]+|-[a-z]", word):
                next(words, None)  # the option's value
        return None


def make_example(
    operator: type[Operator], values: dict[str, Any], **placement: Any
) -> tuple[Operator, tuple[Any, ...]]:
    """Make the operator and the inputs that an `OperatorCommand`'s parsed values describe."""
    names = (*constructor_options(operator), *_TILING)
    op = operator(**{name: values[operator.flag_names.get(name, name)] for name in names}, **placement)
    variant = {name: values[name] for name in variant_options(operator)}
    try:
        return op, op.example(values["shape"], **variant)
    except IronError:
        raise
    except (ValueError, OverflowError) as error:
        given = " ".join(f"{flag(name)} {value}" for name, value in variant.items())
        shape = shape_text(values["shape"])
        raise click.UsageError(f"there are no inputs with --shape {shape} {given}: {error}") from error
