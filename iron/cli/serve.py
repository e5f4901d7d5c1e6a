"""`iron serve`: a model behind OpenAI's API."""

import os
import signal
import sys
import warnings
from typing import Any

import click

from iron.cli import llm
from iron.cli.engines import ModelLoader
from iron.errors import IronWarning, MissingDependencyError


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option("--api-key", envvar="IRON_API_KEY", show_envvar=True, help="The key that callers must send.")
@click.option("--name", help="The model's name in the API. [default: its Hub id, or its file's name]")
@llm.model_options
def serve(model: str, host: str, port: int, api_key: str | None, name: str | None, **loading: Any) -> None:
    """Serve a language model with OpenAI's API.

    MODEL is a folder, a GGUF file or a Hugging Face id. The paths are /v1/chat/completions,
    /v1/completions, /v1/models and /health.

    \b
    Example:
      iron serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    if api_key is not None:
        api_key = api_key.strip()
        if not (api_key and api_key.isascii() and api_key.isprintable()):
            raise click.BadParameter("it must be printable ASCII, and not empty.", param_hint="'--api-key'")
    try:
        from iron.serve.access import Access
        from iron.serve.server import Server, base_url, listen
    except ImportError as error:
        raise MissingDependencyError(
            f"iron serve needs the serve extra ({error}). "
            'Install it from the iron-quant checkout: pip install ".[serve]"'
        ) from error

    name = name or (os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with listen(host, port) as listener:  # a port in use is reported before any download
            access = Access(host, listener.getsockname()[0], api_key)
            if access.warning:
                warnings.warn(access.warning, IronWarning, stacklevel=1)
            loader = ModelLoader(model, **loading)
            loaded = loader.load()
            server = Server(loader.text, loaded.new_state(), [name, model], access)
            where = f"on {loaded.backend}, with a context of {loaded.context} tokens, at {base_url(listener)}"
            click.echo(f"Serving {name} {where}", err=True)
            server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
