"""The families of decoders, one to a file, and finding the one that a checkpoint belongs to."""

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings
from iron.errors import UnsupportedModelError, UnsupportedSettingError
from iron.formats.checks import either
from iron.llm.config import Config
from iron.llm.families.gemma3 import Gemma3
from iron.llm.families.gemma4 import Gemma4, Gemma4Unified
from iron.llm.families.gpt_oss import GptOss
from iron.llm.families.granite import Granite
from iron.llm.families.lfm2 import Lfm2, Lfm2Moe
from iron.llm.families.lfm3 import Lfm3
from iron.llm.families.llama import Llama, Mistral
from iron.llm.families.ministral3 import Ministral3
from iron.llm.families.phi3 import Phi3
from iron.llm.families.qwen import Qwen2, Qwen3
from iron.llm.families.qwen3_5 import Qwen35, Qwen35Moe
from iron.llm.families.qwen3_moe import Qwen3Moe
from iron.llm.families.smollm3 import SmolLM3
from iron.llm.family import Family
from iron.llm.gguf_config import GGUFSettings
from iron.llm.json_config import JsonSettings
from iron.llm.names import Names

FAMILIES: list[type[Family]] = [
    Llama,
    Mistral,
    Ministral3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
    Gemma3,
    Gemma4,
    Gemma4Unified,
    Phi3,
    Granite,
    SmolLM3,
    GptOss,
    Lfm2,
    Lfm2Moe,
    Lfm3,
]


def read_family(checkpoint: Checkpoint, may_attend_both_ways: bool = False) -> Family:
    """Read a model's settings, and refuse any that is not implemented."""
    side_files.check_no_adapter(checkpoint)
    stored = side_files.model_settings(checkpoint)
    kind = _of_gguf(stored) if checkpoint.gguf else _of_folder(stored)
    reader = GGUFSettings if checkpoint.gguf else JsonSettings
    settings = reader(checkpoint, kind.model_types[0], kind.defaults, Names(checkpoint, kind.names))
    family = kind(settings)
    settings.refuse_unread(kind.harmless_settings)
    if not (family.config.causal or may_attend_both_ways):
        raise UnsupportedSettingError(
            f"{stored.file}: use_bidirectional_attention is true, so this model makes embeddings, and no "
            "text; use `iron embed`, or iron.llm.load_encoder"
        )
    return family


def read_config(checkpoint: Checkpoint) -> Config:
    return read_family(checkpoint).config


def _of_gguf(metadata: Settings) -> type[Family]:
    name = metadata.word("general.architecture")
    for family in FAMILIES:
        if name in family.architectures:
            return family
    known = [each for family in FAMILIES for each in family.architectures]
    raise _unknown(metadata, "general.architecture", name, known)


def _of_folder(config: Settings) -> type[Family]:
    """A multimodal wrapper may hold the text model of more than one family."""
    if not config.values:
        config.refuse("the file is missing or empty, and a model cannot run without its settings")
    outer = config.word("model_type")
    inner = config.section("text_config").word("model_type", outer)
    for family in FAMILIES:
        if outer in family.model_types and inner in family.model_types:
            return family
    is_wrapper = any(outer in family.model_types for family in FAMILIES)
    key, name = ("text_config's model_type", inner) if is_wrapper else ("model_type", outer)
    raise _unknown(config, key, name, [family.model_types[0] for family in FAMILIES])


def _unknown(settings: Settings, key: str, name: str, known: list[str]) -> UnsupportedModelError:
    given = f"is {brief(name)}" if name else "is missing"
    return UnsupportedModelError(f"{settings.file}: {key} {given}, but iron.llm runs only {either(known)}")
