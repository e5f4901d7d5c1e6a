"""`iron completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. To use it, add a line to the shell's start-up file:

    \b
      bash   eval "$(iron completion bash)"
      zsh    eval "$(iron completion zsh)"
      fish   iron completion fish | source
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "iron", "_IRON_COMPLETE").source())
