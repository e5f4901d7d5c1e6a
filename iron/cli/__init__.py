"""The `iron` command. Each subcommand is one module, imported only when it runs."""

import importlib
import warnings
from typing import Any, NamedTuple

import click
from click.shell_completion import CompletionItem

from iron.errors import IronError
from iron.version import __version__

_INTERRUPTED = 130  # Shells report this status for Ctrl-C.


class _Subcommand(NamedTuple):
    attribute: str  # It is in the module that has the command's name.
    summary: str


_COMMANDS = {
    "bench": _Subcommand("bench", "Time the operators, or a whole model."),
    "cache": _Subcommand("cache", "Inspect, fill or empty the build cache."),
    "chat": _Subcommand("chat", "Chat with a model."),
    "compile": _Subcommand("compile_", "Build operators ahead of time; needs no NPU."),
    "completion": _Subcommand("completion", "Print a shell's completion script."),
    "doctor": _Subcommand("doctor", "Check this machine's set-up."),
    "embed": _Subcommand("embed", "Turn texts into vectors."),
    "generate": _Subcommand("generate", "Generate text with a model."),
    "list": _Subcommand("list_", "List the operators."),
    "mlir": _Subcommand("mlir", "Print an operator's design as MLIR."),
    "quantize": _Subcommand("quantize", "Quantize a model, and save it."),
    "selftest": _Subcommand("selftest", "Check every operator against its reference."),
    "serve": _Subcommand("serve", "Serve a model with OpenAI's API."),
    "sweep": _Subcommand("sweep", "Check and time operators over sizes and grids."),
}


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {' '.join(str(message).split())}", err=True)


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), _COMMANDS[cmd_name].attribute)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.summary) for name, command in _COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(n, help=c.summary) for n, c in _COMMANDS.items() if n.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            raise  # click ends quietly
        except MemoryError as error:
            raise click.ClickException(f"out of memory. {error}".strip()) from error
        except (IronError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group("iron", cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="iron-quant %(version)s")
def main() -> None:
    """Quantized operators for AMD Ryzen AI NPUs."""
