"""compressed-tensors, as llmcompressor saves it: packed and plain integers, FP8, MXFP8 and MXFP4."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from iron.checkpoints.patterns import first_matches
from iron.checkpoints.readers.base import (
    ACTIVATION_PARTS,
    LayerInfo,
    Parts,
    Reader,
    StoredLayer,
    distinct,
    fitting,
)
from iron.checkpoints.safetensors import StoredTensor
from iron.checkpoints.settings import Settings
from iron.errors import IronTypeError, IronValueError
from iron.formats import layouts
from iron.formats.checks import SCALE_DTYPES, WORD_DTYPES, check_shape, check_size, resolve_group_size
from iron.formats.dtypes import E4M3, E8M0
from iron.formats.mx import BLOCK
from iron.formats.packing import ceil_div, codes_from_stream, transposed, unpack_fields
from iron.formats.schemes import SCHEME_TABLE, SCHEMES, Scheme
from iron.formats.weight import QuantizedWeight

# Each format, and the schemes that it may hold. A label alone does not fix the scheme.
_FORMATS = {
    "pack-quantized": ("int4", "int8"),
    "int-quantized": ("int8",),
    "float-quantized": ("fp8", "mxfp8"),
    "naive-quantized": ("int8", "fp8"),
    "mxfp8-quantized": ("mxfp8",),
    "mxfp4-pack-quantized": ("mxfp4",),
    "mixed-precision": SCHEMES,
    "dense": SCHEMES,
}
_WEIGHT_PARTS = ("weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")


class CompressedTensorsReader(Reader):
    markers = ("weight_packed", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        if settings.get("quantization_config"):  # the earliest releases nested it
            settings = settings.overridden(settings.section("quantization_config"))
        super().__init__(settings)
        if (sparsity := settings.section("sparsity_config").word("format", "dense")) != "dense":
            settings.refuse(f"the sparse format {sparsity!r} is not supported")
        if settings.section("transform_config").get("config_groups"):
            settings.refuse("transform_config is not supported: the weights need their inputs rotated")
        self._format = settings.choice("format", _FORMATS, "mixed-precision")

        sections = settings.section("config_groups")
        groups = [sections.section(name) for name in sections.values]
        self._groups = [group for group in groups if group.section("weights").values]
        self._targets = {target: group for group in self._groups for target in group.strings("targets")}
        self._ignored = set(settings.strings("ignore"))
        self._matches: dict[str, str] = {}  # the first regular expression that matches each layer
        self._strays: list[Settings] = []
        self.expects_layers = bool(self._groups)  # it may quantize only the KV cache
        inputs = [group.section("input_activations") for group in groups]
        described = {_describe(args) for args in inputs if args.values}
        self.activation_scheme = ", ".join(sorted(described)) or None

    def match_rules(self, names: Sequence[str]) -> None:
        rules = [rule for rule in (*sorted(self._ignored), *sorted(self._targets)) if rule.startswith("re:")]
        found = first_matches(self.settings, [rule[3:] for rule in rules], names)
        self._matches = {name: rules[index] for name, index in found.items()}
        used = {*names, *self._matches.values(), "Linear"}
        self._strays = distinct(group for target, group in self._targets.items() if target not in used)

    def layer(self, parts: Parts) -> StoredLayer:
        def suits(group: Settings) -> bool:
            return group.section("weights").flag("symmetric", True) != ("weight_zero_point" in parts)

        group, build = self._group(parts.name), partial(self._build, parts)
        meant = partial(fitting, build, list(filter(suits, self._strays)))
        if (group is None or not suits(group)) and (layer := meant()):
            return layer
        try:
            if group is None:
                raise IronValueError(
                    f"it is stored quantized, but no group in {self.settings.file.name} targets it"
                )
            return build(group)
        except (IronValueError, IronTypeError):
            if layer := meant() or fitting(build, self._strays):
                return layer
            raise

    def _build(self, parts: Parts, group: Settings) -> StoredLayer:
        label = group.choice("format", _FORMATS, self._format)
        layer = CompressedLayer(parts, group.section("weights"))
        if layer.info.scheme not in _FORMATS[label]:
            raise IronValueError(f"its tensors hold {layer.info.scheme}, but the format is {label}")
        return layer

    def _group(self, name: str) -> Settings | None:
        """The most specific target wins: the name, then a pattern, then the module's class."""
        matches = [name, self._matches.get(name, name)]
        if self._ignored.intersection(matches):
            raise self.left_unquantized()
        classes = ["Embedding", "Linear"] if "embed" in name.rpartition(".")[2] else ["Linear"]
        for target in [*matches, *classes]:
            if target in self._targets:
                return self._targets[target]
        # The targets of a lone group may be classes, which a file does not record.
        return self._groups[0] if len(self._groups) == 1 else None


def _describe(args: Settings) -> str:
    timing = "dynamic" if args.get("dynamic") == "local" or args.flag("dynamic", False) else "static"
    kind = "fp" if args.word("type", "int") == "float" else "int"
    return f"{timing} {kind}{args.integer('num_bits', 8)} per {args.word('strategy', 'tensor')}"


class CompressedLayer(StoredLayer):
    def __init__(self, parts: Parts, args: Settings) -> None:
        self.parts, self.bits = parts, args.integer("num_bits", 8)
        self.symmetric = args.flag("symmetric", True)
        self.packed = "weight_packed" in parts
        if "weight_global_scale" in parts:
            raise IronValueError("it has a weight_global_scale, as nvfp4 does, which is not supported")
        if not self.packed and parts.need("weight").dtype in SCALE_DTYPES:
            raise IronValueError(
                f"its weight is {parts.need('weight').dtype}, not codes: the model was saved uncompressed"
            )
        if args.choice("type", ["int", "float"], "int") == "int":
            scheme, (n, k) = self._check_integers()
        else:
            scheme, (n, k) = self._check_floats()
        parts.allow_only("weight_packed" if self.packed else "weight", *_WEIGHT_PARTS, *ACTIVATION_PARTS)

        stated = _block(args, k)
        self.block = layouts.scale_block("weight_scale", self.scales.shape, n, k, stated)
        size = resolve_group_size(self.block[1], k)
        if stated is None and size < k:
            raise IronValueError(
                f"weight_scale has shape {list(self.scales.shape)}, but no group or block size is set"
            )
        spec = SCHEME_TABLE[scheme]
        if spec.mx and self.block != (1, BLOCK):
            raise IronValueError(f"{scheme} has one scale for {BLOCK} columns, but the settings say {size}")
        self.zeros = self._check_zeros(spec)

        ordered = str(args.get("actorder")).lower() in ("group", "dynamic", "true") and size < k
        self.g_idx = None
        if ordered or "weight_g_idx" in parts:
            self.g_idx = parts.need("weight_g_idx", [np.int32, np.int64])
            check_shape("weight_g_idx", self.g_idx.shape, (k,), f"a weight of shape {[n, k]}")
        dtype = np.dtype(np.uint8) if spec.mx else self.scales.dtype
        self.info = LayerInfo(
            (n, k), scheme, size, dtype, spec.zero_point != 0 or not self.symmetric, ordered
        )

    def _check_integers(self) -> tuple[str, tuple[int, int]]:
        parts, bits = self.parts, self.bits
        if not 2 <= bits <= 8:
            raise IronValueError(f"num_bits must be 2 to 8 for integers, but is {bits}")
        self.scales = parts.need("weight_scale", SCALE_DTYPES)
        if not self.packed:
            self.codes = parts.need("weight", [np.int8])
            return "int8", _matrix_shape(self.codes, 1)
        self.codes = parts.need("weight_packed", WORD_DTYPES)
        stored = parts.need("weight_shape", [np.int64, np.int32])
        check_shape("weight_shape", stored.shape, (2,), "a matrix")
        n, k = stored.read().tolist()
        check_size(n, k)
        why = f"a {bits}-bit weight of shape {[n, k]}"
        check_shape("weight_packed", self.codes.shape, (n, ceil_div(k * bits, 32)), why)
        return "int4" if bits <= 4 else "int8", (n, k)

    def _check_floats(self) -> tuple[str, tuple[int, int]]:
        parts = self.parts
        if not self.symmetric:
            raise IronValueError("float weights must be symmetric, but the settings say that they are not")
        if self.bits == 4:
            self.codes = parts.need("weight_packed", [np.uint8])
            self.scales = parts.need("weight_scale", [np.uint8, E8M0])
            return "mxfp4", _matrix_shape(self.codes, 2)
        if self.bits != 8:
            raise IronValueError(f"num_bits must be 4 or 8 for floats, but is {self.bits}")
        self.codes = parts.need("weight", [E4M3])
        self.scales = parts.need("weight_scale", [*SCALE_DTYPES, np.uint8, E8M0])
        return "fp8" if self.scales.dtype in SCALE_DTYPES else "mxfp8", _matrix_shape(self.codes, 1)

    def _check_zeros(self, spec: Scheme) -> StoredTensor | None:
        if self.symmetric and "weight_zero_point" not in self.parts:
            return None
        if not spec.zeros:
            return self.parts.need("weight_zero_point")
        zeros = self.parts.need("weight_zero_point", [np.int8, *WORD_DTYPES] if self.packed else [np.int8])
        shape = self.scales.shape
        if zeros.dtype != np.int8:
            if len(shape) != 2:
                raise IronValueError(
                    f"packed zero points need scales with two axes, but they have {list(shape)}"
                )
            shape = (ceil_div(shape[0] * self.bits, 32), shape[1])
        check_shape("weight_zero_point", zeros.shape, shape, f"scales of shape {list(self.scales.shape)}")
        return zeros

    def read(self) -> QuantizedWeight:
        (n, k), scheme = self.info.shape, self.info.scheme
        codes = self.codes.read()
        if self.packed and SCHEME_TABLE[scheme].kind == "integer":
            codes = codes_from_stream(codes, self.bits, k)
        scales = layouts.expand_rows(self.scales.read().view(self.info.scale_dtype), n, k, self.block)
        g_idx = self.g_idx.read() if self.g_idx else None
        if g_idx is not None and not self.info.act_order and (g_idx == -1).all():
            g_idx = None  # never filled in
        return QuantizedWeight(
            (n, k), scheme, codes, scales, self._zero_points(), self.info.group_size, g_idx
        )

    def _zero_points(self) -> np.ndarray | None:
        spec, middle = SCHEME_TABLE[self.info.scheme], 1 << (self.bits - 1)
        signed = self.zeros.read() if self.zeros else np.zeros(self.scales.shape, np.int8)
        if spec.zeros and signed.dtype != np.int8:
            fields = unpack_fields(transposed(signed), self.bits, self.scales.shape[0])
            signed = (transposed(fields) - np.uint8(middle)).view(np.int8)
        if self.symmetric and (signed != 0).any():
            raise IronValueError("the settings say symmetric, but weight_zero_point is not all zeros")
        if not self.info.has_zeros:
            return None
        if signed.size and not -middle <= int(signed.min()) <= int(signed.max()) < middle:
            raise IronValueError(f"weight_zero_point must be in {-middle}..{middle - 1} for {self.bits} bits")
        zeros = signed if spec.signed else (signed + np.int8(middle)).view(np.uint8)
        return layouts.expand_rows(zeros, *self.info.shape, self.block)


def _matrix_shape(codes: StoredTensor, per_byte: int) -> tuple[int, int]:
    if len(codes.shape) != 2:
        raise IronValueError(f"its codes must have two axes, but have shape {list(codes.shape)}")
    n, k = codes.shape[0], codes.shape[1] * per_byte
    check_size(n, k)
    return n, k


def _block(args: Settings, k: int) -> tuple[int, int] | None:
    """Return the rows and columns under one scale, or None for one scale a row or a tensor."""
    implied = "group" if args.get("group_size") is not None else "tensor"
    strategy = args.choice("strategy", ["tensor", "channel", "group", "block"], implied)
    if strategy == "group":
        return 1, resolve_group_size(args.integer("group_size"), k)
    return args.block("block_structure") if strategy == "block" else None
