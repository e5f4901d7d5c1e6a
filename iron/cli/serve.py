"""`iron serve`: a model behind OpenAI's API."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli import llm
from iron.cli.engines import ModelLoader, choose
from iron.cli.operators import flag
from iron.cli.output import progress
from iron.errors import MissingDependencyError
from iron.llm.encoders.loading import is_encoder, load_encoder, read_encoder

if TYPE_CHECKING:
    from iron.serve.service import Service

_FOR_ENCODERS = ("quantize", "group_size", "backend", "target")


def _checked_key(context: click.Context, option: click.Parameter, key: str | None) -> str | None:
    if key is None:
        return None
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise click.BadParameter("it must be printable ASCII, and not empty.")
    return key


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option(
    "--api-key",
    envvar="IRON_API_KEY",
    show_envvar=True,
    callback=_checked_key,
    help="The key that callers must send. [default: none on loopback, and else a new one]",
)
@click.option("--no-api-key", is_flag=True, help="Let anyone who can reach --host use the model.")
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Admit a site or a desktop client. It may be repeated.",
)
@click.option("--name", help="The model's name in the API. [default: its Hub id, or its file's name]")
@click.option(
    "--cache-memory",
    type=click.IntRange(min=0),
    default=2048,
    show_default=True,
    metavar="MIB",
    help="The memory for the KV caches of conversations that are waiting for their next turn.",
)
@llm.model_options
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    no_api_key: bool,
    allow_origin: tuple[str, ...],
    name: str | None,
    cache_memory: int,
    **loading: Any,
) -> None:
    """Serve a language model with OpenAI's API.

    MODEL is a folder, a GGUF file or a Hugging Face id. The paths are /v1/chat/completions, /v1/responses,
    /v1/completions, /v1/models and /health. For an encoder, /v1/embeddings replaces the first three.

    \b
    Example:
      iron serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    if api_key and no_api_key:
        raise click.UsageError("--no-api-key contradicts --api-key, or IRON_API_KEY.")
    try:
        from iron.serve.access import Access, checked_origin, needed_key
        from iron.serve.server import Server, base_url, listen
    except ImportError as error:
        raise MissingDependencyError(
            f"iron serve needs the serve extra ({error}). "
            'Install it from the iron-quant checkout: pip install ".[serve]"'
        ) from error

    origins = tuple(map(checked_origin, allow_origin))
    name = name or (os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with listen(host, port) as listener:  # A port in use is reported before any download.
            address = listener.getsockname()[0]
            if not (api_key or no_api_key) and (api_key := needed_key(address)):
                click.echo(
                    f"Other machines can reach {host}, so callers must send this API key: {api_key}", err=True
                )
            service, backend = _load_service(model, cache_memory << 20, loading)
            server = Server(service, [name, model], Access(host, address, api_key, origins))
            where = f"on {backend}, with a context of {service.context} tokens, at {base_url(listener)}"
            click.echo(f"Serving {name} {where}", err=True)
            server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)


def _load_service(model: str, cache_bytes: int, options: dict[str, Any]) -> tuple["Service", str]:
    """Load a model of either kind, and say on which back end it runs."""
    from iron.serve.service import TextService

    def check(preview: Checkpoint) -> object:
        return read_encoder(preview) if is_encoder(preview) else choose(options["engine"], preview, options)

    get_backend(options["backend"], options["target"])  # A missing NPU is reported before any download.
    checkpoint = load_weights(model, revision=options["revision"], check=check)
    if is_encoder(checkpoint):
        return _load_embedding_service(checkpoint, options)
    loader = ModelLoader(checkpoint, **options)
    loaded = loader.load(for_many_answers=True)
    return TextService(loader.text, loaded, cache_bytes, loader.load_draft()), loaded.backend


def _load_embedding_service(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple["Service", str]:
    from iron.serve.embeddings import EmbeddingService

    context = click.get_current_context()
    for name in options.keys() - {*_FOR_ENCODERS, "revision"}:
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{flag(name)} is not for an embedding model.")
    with llm.loading_progress(checkpoint, quantizes=not checkpoint) as show:
        encoder = load_encoder(checkpoint, progress=show, **{name: options[name] for name in _FOR_ENCODERS})
    click.echo(f"Weights: {encoder.weights}", err=True)
    with progress("Preparing kernels, which the first run must build"):
        encoder.warm_up()
    return EmbeddingService(encoder), encoder.backend
