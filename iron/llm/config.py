"""A decoder's settings, and how a family asks for them in either format.

A key that nobody has asked for is refused, unless it is known to be harmless.
"""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from iron.checkpoints.files import brief, warn
from iron.checkpoints.settings import Settings
from iron.errors import UnsupportedSettingError
from iron.llm.rope import Rope, positive

MAX_LAYERS = 1 << 12
MAX_HEAD_SIZE = 1 << 12
FULL, SLIDING = "full_attention", "sliding_attention"

Windows = tuple[int | None, ...]  # There is one for each layer. A token counts in its own window.


@dataclass(frozen=True)
class Config:
    """These are the settings that all families have."""

    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    activation: str  # as GLU names it: "silu", or "gelu" in its tanh form
    biases: frozenset[str]  # the parts that must have one, such as "q"
    embedding_scale: float
    attention_scale: float
    tied_head: bool
    context: int
    windows: Windows = field(repr=False)
    ropes: tuple[Rope | None, ...] = field(repr=False)  # for each layer
    causal: bool  # If not, a window reaches as far ahead as it does back.


class ModelSettings(abc.ABC):
    """A family reads config.json, or a GGUF file's metadata, through this.

    A setting is asked for by two keys: that of config.json, and that of GGUF, without the architecture
    before it. Where a format has no key, give None, and the default applies.
    """

    is_gguf: bool
    context: int

    def __init__(self, family: str, stored: Settings) -> None:
        self.family, self.stored = family, stored
        self.hidden = self.size("hidden_size", "embedding_length")
        self.heads = self.size("num_attention_heads", "attention.head_count")
        self.layers = self.size("num_hidden_layers", "block_count", most=MAX_LAYERS)
        self.head_size = self.size(
            "head_dim", "attention.key_length", self.hidden // self.heads, MAX_HEAD_SIZE
        )

    def config(self, **differences: Any) -> Config:
        """Make the Config. Each field that is not among `differences` is read as Llama's is."""
        usual: dict[str, Callable[[], Any]] = {
            "vocabulary": self._vocabulary,
            "intermediate": lambda: self.size("intermediate_size", "feed_forward_length"),
            "kv_heads": lambda: self.size("num_key_value_heads", "attention.head_count_kv", self.heads),
            "eps": self.eps,
            "activation": self.activation,
            "biases": self.biases,
            "embedding_scale": lambda: 1.0,
            "attention_scale": lambda: self.number(None, "attention.scale", 0) or self.head_size**-0.5,
            "tied_head": self._is_head_tied,
            "windows": self.no_windows,
            "ropes": lambda: (self.rope(),) * self.layers,
            "causal": lambda: True,
        }
        fields = {name: read() for name, read in usual.items() if name not in differences}
        fields |= {name: getattr(self, name) for name in _PLAIN_FIELDS}
        config = Config(**fields | differences)
        check_heads(self.stored, config.heads, config.kv_heads)
        return config

    def get(self, in_json: str | None, in_gguf: str | None, default: Any = None) -> Any:
        return self.stored.get(self.key(in_json, in_gguf), default)

    def integer(self, in_json: str | None, in_gguf: str | None, default: int | None = None) -> int:
        return self.stored.integer(self.key(in_json, in_gguf), default)

    def integers(self, in_json: str | None, in_gguf: str | None) -> list[int]:
        return self.stored.integers(self.key(in_json, in_gguf))

    def number(self, in_json: str | None, in_gguf: str | None, default: float | None = None) -> float:
        return self.stored.number(self.key(in_json, in_gguf), default)

    def positive(self, in_json: str | None, in_gguf: str | None, default: float | None = None) -> float:
        return positive(self.stored, self.key(in_json, in_gguf), default)

    def flag(self, in_json: str | None, in_gguf: str | None, default: bool) -> bool:
        return self.stored.flag(self.key(in_json, in_gguf), default)

    def size(
        self, in_json: str | None, in_gguf: str | None, default: int | None = None, most: int = 1 << 40
    ) -> int:
        """Read an integer from 1. It may be listed for each layer, if they all agree."""
        key = self.key(in_json, in_gguf)
        values = self.stored.get(key)
        if not (isinstance(values, list) and values):
            return size(self.stored, key, default, most)
        if any(value != values[0] for value in values):
            unsupported(self.stored, key, values)
        return size(Settings({key: values[0]}, self.stored.file), key, default, most)

    def by_layer(self, in_json: str | None, in_gguf: str | None, usual: Sequence[int]) -> list[int]:
        """Read a list that has an integer or a flag for each layer. One value stands for all."""
        key = self.key(in_json, in_gguf)
        values = self.stored.get(key, list(usual))
        values = values if isinstance(values, list) else [values] * len(usual)
        if len(values) != len(usual):
            self.stored.refuse(f"{key} must have {len(usual)} entries, but is {brief(values)}")
        numbers = [int(value) if isinstance(value, bool) else value for value in values]
        return Settings({key: numbers}, self.stored.file).integers(key)

    def require(self, in_json: str | None, in_gguf: str | None, wanted: object) -> None:
        """Refuse a setting that is given, unless it has the one value that is implemented."""
        if (value := self.get(in_json, in_gguf, wanted)) != wanted:
            unsupported(self.stored, self.key(in_json, in_gguf), value)

    def eps(self, in_json: str = "rms_norm_eps") -> float:
        return self.positive(in_json, "attention.layer_norm_rms_epsilon", None if self.is_gguf else 1e-6)

    def activation(self, usual: str = "silu", in_json: str = "hidden_act") -> str:
        """`in_json` is the key that transformers reads for this family."""
        given = {key: self.stored.word(self.key(key, None)) for key in ("hidden_act", "hidden_activation")}
        if given[in_json] and given[in_json] not in _ACTIVATIONS:
            unsupported(self.stored, in_json, given[in_json])
        return _ACTIVATIONS.get(given[in_json], usual)

    def biases(self) -> frozenset[str]:
        attention = ("q", "k", "v", "o") if self.flag("attention_bias", None, False) else ()
        mlp = ("gate", "up", "down") if self.flag("mlp_bias", None, False) else ()
        return frozenset((*attention, *mlp))

    def window(self) -> int | None:
        if self.get("sliding_window", "attention.sliding_window") in (None, 0):
            return None
        return self.size("sliding_window", "attention.sliding_window")

    def layer_types(self, usual: Sequence[str], known: Sequence[str] = (FULL, SLIDING)) -> list[str]:
        """Give config.json's layer_types, or else `usual`."""
        kinds = self.stored.strings(self.key("layer_types", None)) or list(usual)
        if len(kinds) != self.layers:
            self.stored.refuse(f"layer_types has {len(kinds)} entries, but there are {self.layers} layers")
        if others := set(kinds) - set(known):
            unsupported(self.stored, "one of layer_types", min(others))
        return kinds

    def windows(self, usual: Sequence[int]) -> Windows:
        """Give the window to the layers that the file names, or else to those that `usual` marks."""
        kinds = self.layer_types([SLIDING if each else FULL for each in usual])
        window = self.window()
        return tuple(window if kind == SLIDING else None for kind in kinds)

    def periodic_windows(self, usual_period: int) -> Windows:
        """Give the window to all layers but the last of each period."""
        keys = "sliding_window_pattern", "attention.sliding_window_pattern"
        if self.is_gguf and isinstance(self.get(*keys), list):
            return self.windows(self.by_layer(*keys, [0] * self.layers))
        period = self.size(*keys, usual_period)
        return self.windows([(layer + 1) % period > 0 for layer in range(self.layers)])

    def no_windows(self) -> Windows:
        """A family without windows may still name one that is too long to matter."""
        window = self.window()
        if window and window < self.context:
            unsupported(self.stored, self.key("sliding_window", "attention.sliding_window"), window)
        self.layer_types([FULL] * self.layers)
        return (None,) * self.layers

    @abc.abstractmethod
    def key(self, in_json: str | None, in_gguf: str | None) -> str:
        """Give the key as this file spells it, or "" if it has none."""

    @abc.abstractmethod
    def rope(self, may_be_partial: bool = False) -> Rope:
        """Read the RoPE of a family that has one kind."""

    @abc.abstractmethod
    def two_ropes(self, full_size: int, sliding_size: int) -> tuple[Rope, Rope]:
        """Read the RoPE of the layers without a window, and that of those with one, for such heads."""

    @abc.abstractmethod
    def rope_number(self, in_json: str, in_gguf: str, default: float | None = None) -> float:
        """Read a number that config.json keeps among RoPE's settings."""

    @abc.abstractmethod
    def refuse_unread(self, harmless: str) -> None:
        """`harmless` is a pattern of the family's own keys that never matter."""

    @abc.abstractmethod
    def _vocabulary(self) -> int: ...

    @abc.abstractmethod
    def _is_head_tied(self) -> bool: ...


_PLAIN_FIELDS = ("family", "hidden", "heads", "layers", "head_size", "context")
_ACTIVATIONS = {"silu": "silu", "swish": "silu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"), "gelu"
)


class _Watched(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def watched(values: Mapping[str, Any], file: Path) -> Settings:
    return Settings(_Watched(values), file)


def refuse_unread(settings: Settings, harmless: str, neutral: Mapping[str, Any]) -> None:
    """`harmless` is a pattern of keys that never matter; `neutral` has the value at which a key does not."""
    assert isinstance(settings.values, _Watched)
    for key, value in settings.values.items():
        known = key in settings.values.read or re.fullmatch(harmless, key, re.VERBOSE)
        if not known and value is not None and value != neutral.get(key):
            unsupported(settings, key, value)


def pass_over(settings: Settings, key: str, oracle: str) -> None:
    """Warn of a factor that the program which the file was made for does not apply either."""
    if settings.get(key, 1) != 1:
        warn(f"{settings.file}: {key} is {brief(settings.get(key))}, which is ignored, as it is in {oracle}")


def unsupported(settings: Settings, key: str, value: object) -> NoReturn:
    raise UnsupportedSettingError(
        f"{settings.file}: {key} is {brief(value)}, which iron.llm does not implement, and which may change "
        "the model's results"
    )


def size(settings: Settings, key: str, default: int | None = None, most: int = 1 << 40) -> int:
    value = settings.integer(key, default)
    return value if 1 <= value <= most else settings.refuse(f"{key} must be in 1..{most:,}, but is {value}")


def check_heads(settings: Settings, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        settings.refuse(f"{heads} attention heads cannot share {kv_heads} key and value heads evenly")


def check_rope(settings: Settings, base: float, turned: int, head_size: int) -> None:
    if base <= 1:
        settings.refuse(f"RoPE's base must be above 1, but is {base:g}")
    if turned % 2 or not 0 < turned <= head_size:
        settings.refuse(f"RoPE must turn an even number of a head's {head_size} values, but turns {turned}")
