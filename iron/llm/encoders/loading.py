"""Loading an encoder."""

import os
from collections.abc import Callable

from iron.checkpoints import Checkpoint, load_weights, side_files
from iron.checkpoints.files import brief
from iron.errors import UnsupportedModelError
from iron.formats.checks import either
from iron.llm.encoders import bert
from iron.llm.encoders.decoders import FAMILIES, HeadlessDecoder
from iron.llm.encoders.encoder import Encoder, EncoderNetwork
from iron.llm.encoders.pipeline import Pipeline, read_pipeline
from iron.llm.families import read_family
from iron.llm.family import Family
from iron.llm.model import LoadOptions
from iron.llm.packing import GROUP
from iron.llm.weights import HeaderTensors, Tensors


def load_encoder(
    source: str | os.PathLike[str] | Checkpoint,
    quantize: str | None = None,
    backend: str | None = None,
    target: str | None = None,
    *,
    group_size: int = GROUP,
    revision: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Encoder:
    """Load an embedding model from a sentence-transformers folder, or from its Hub id.

    Dense weights are held as int8 in groups of 32, unless `quantize` names a scheme, or "bf16".
    """
    options = LoadOptions.checked(quantize, None, "bf16", backend, target, group_size)
    if not isinstance(source, Checkpoint):
        source = load_weights(source, revision=revision, check=read_encoder)
    model, pipeline = read_encoder(source)
    tensors = options.tensors(source, Tensors, progress)
    network: EncoderNetwork
    if isinstance(model, Family):
        model.check(source, has_head=False)
        with tensors.keeping():
            network = HeadlessDecoder(model, tensors)
    else:
        headers = HeaderTensors.for_checking(source)
        bert.Bert(model, headers)
        headers.refuse_unused(model.family, bert.HARMLESS_TENSORS)
        with tensors.keeping():
            network = bert.Bert(model, tensors)
    return Encoder(network, pipeline, tensors, options.place)


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Tell whether a model was made for embeddings, rather than for text."""
    if checkpoint.gguf:
        return False
    settings = side_files.model_settings(checkpoint)
    has_modules = os.path.lexists(checkpoint.folder / "modules.json")
    both_ways = settings.get("use_bidirectional_attention") is True
    return has_modules or both_ways or settings.word("model_type") in bert.MODEL_TYPES


def read_encoder(checkpoint: Checkpoint) -> tuple[Family | bert.BertConfig, Pipeline]:
    """Read all of an encoder's settings, and refuse any that is not implemented."""
    if checkpoint.gguf:
        raise UnsupportedModelError(
            f"{checkpoint.gguf}: encoders load from sentence-transformers folders, not from GGUF files"
        )
    side_files.check_no_adapter(checkpoint)
    settings = side_files.model_settings(checkpoint)
    if settings.word("model_type") in bert.MODEL_TYPES:
        config = bert.read_bert_config(checkpoint)
        return config, read_pipeline(checkpoint, config.hidden, config.context)
    if settings.word("model_type").removesuffix("_text") not in FAMILIES:
        raise UnsupportedModelError(
            f"{settings.file}: model_type is {brief(settings.get('model_type'))}, "
            f"but an encoder must be {either([*bert.MODEL_TYPES, *FAMILIES])}"
        )
    family = read_family(checkpoint, may_attend_both_ways=True)
    return family, read_pipeline(checkpoint, family.config.hidden, family.config.context)
