"""Any transformers model that makes text, with the kind of state that `iron.llm` generates on."""

import copy
import inspect
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from iron.checkpoints import Checkpoint, side_files
from iron.errors import CheckpointError, NonFiniteError
from iron.nn import architecture
from iron.nn.linear import Linear
from iron.nn.overflow import OVERFLOW
from iron.nn.surgery import output_heads

_NO_LIMIT = 1 << 20  # This is the context of a model that states none, such as Mamba.
# A model's cache has one of these names, by its family and the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def vocabulary_size(checkpoint: Checkpoint) -> int:
    """Count a model's tokens, and refuse one that does not make text, before any weight is read."""
    side_files.check_no_adapter(checkpoint)
    network = architecture.skeleton(checkpoint, architecture.read_config(checkpoint), torch.float32)
    if not network.can_generate() or network.main_input_name != "input_ids":
        raise CheckpointError(
            f"{checkpoint.folder} holds a {type(network).__name__}, which does not make text from text"
        )
    return int(network.config.get_text_config(decoder=True).vocab_size)


@contextmanager
def converted_tokenizer(checkpoint: Checkpoint) -> Iterator[Checkpoint | None]:
    """Give the checkpoint as if it had a tokenizer.json, if transformers can make one from its files."""
    with tempfile.TemporaryDirectory(prefix="iron-tokenizer-") as folder:
        with suppress(Exception):  # The caller reports why the files could not be read as they are.
            tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            is_made_up = len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1  # It found no files.
            if not is_made_up:
                tokenizer.save_pretrained(folder)
        converted = copy.copy(checkpoint)
        converted.folder = Path(folder)
        yield converted if (converted.folder / "tokenizer.json").exists() else None


class TorchModel:
    """A model from `load_model`, with what generating needs to know of it."""

    def __init__(self, network: Any, checkpoint: Checkpoint, context: int | None = None) -> None:
        self._network = network
        self._layers = [module for module in network.modules() if isinstance(module, Linear)]
        config = network.config.get_text_config()
        stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        self.context = min(side_files.context_length(checkpoint, stated) or _NO_LIMIT, context or _NO_LIMIT)
        self.backend = self._layers[0].backend if self._layers else "torch"
        schemes = " + ".join(dict.fromkeys(layer.scheme for layer in self._layers))
        self.weights = schemes or f"{network.dtype}, which stay in torch; try --quantize int8"

    def new_state(self) -> "TorchState":
        return TorchState(self._network, self.context)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run each kind of layer on a block and on one row, so that no answer waits for a compiler."""
        kinds = {(layer.projection.stack.packed.shape, layer.extra_repr()): layer for layer in self._layers}
        heads = output_heads(self._network)
        for layer in kinds.values():
            layer(torch.zeros(1, layer.in_features, dtype=layer.dtype))
            if layer not in heads:  # Generating needs only the last row of logits.
                layer(torch.zeros(32, layer.in_features, dtype=layer.dtype))


class TorchState:
    """The tokens so far, with transformers' cache of them.

    An encoder-decoder, such as T5, encodes the prompt whole, and only its answer is in the cache.
    """

    draft_room = 0  # In torch, a token's logits depend on how many tokens go with it.

    def __init__(self, network: Any, context: int) -> None:
        self.ids: list[int] = []
        self.context = context
        self.progress: Callable[[int, int], None] | None = None
        self._network = network
        self._parameters = inspect.signature(network.forward).parameters
        self._cache: dict[str, Any] = {}  # It is held as the keyword that passes it back.
        self._encoded: Any = None

    @property
    def nbytes(self) -> int:
        return _tensor_bytes(self._cache)

    @property
    def reusable(self) -> int:
        return 0 if self._network.config.is_encoder_decoder else len(self.ids)

    def feed_prompt(self, ids: Sequence[int]) -> np.ndarray:
        if self._network.config.is_encoder_decoder:
            return self._encode(list(ids))
        return self._append(list(ids), rows=1)[0]

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        return self._append(list(ids), rows=len(ids))

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. A cache with windows or recurrent layers keeps all or none."""
        if length == len(self.ids):
            return
        if length and self._has_every_position():
            (cache,) = self._cache.values()
            cache.crop(length - len(self.ids))
            del self.ids[length:]
        else:
            self.ids, self._cache = [], {}

    def copy(self, length: int | None = None) -> "TorchState":
        twin = copy.copy(self)
        twin.ids, twin._cache = list(self.ids), copy.deepcopy(self._cache)
        twin.truncate(len(self.ids) if length is None else length)
        return twin

    def _has_every_position(self) -> bool:
        layers = [layer for cache in self._cache.values() for layer in getattr(cache, "layers", ())]
        return bool(layers) and all(type(layer) is transformers.DynamicLayer for layer in layers)

    @torch.inference_mode()
    def _encode(self, prompt: list[int]) -> np.ndarray:
        config = self._network.generation_config
        end = np.atleast_1d(config.eos_token_id)[0]  # These models' tokenizers end every text with it.
        self._encoded = self._network.get_encoder()(torch.tensor([[*prompt, end]]))
        self._cache = {}
        logits = self._forward([config.decoder_start_token_id], rows=1)
        self.ids = prompt
        return logits[0]

    def _append(self, ids: list[int], rows: int) -> np.ndarray:
        sequence = self.ids + ids
        # Some recurrent layers take several tokens at once only at the start, and old models have no cache.
        if not self._cache or (len(ids) > 1 and not self._has_every_position()):
            ids, self._cache = sequence, {}
        try:
            logits = self._forward(ids, rows)
        except BaseException:
            self.ids, self._cache = [], {}  # Some layers may have cached the tokens, and others not.
            raise
        self.ids = sequence
        return logits

    @torch.inference_mode()
    def _forward(self, ids: list[int], rows: int) -> np.ndarray:
        """Run the model on tokens, and return the last `rows` of their logits."""
        inputs: dict[str, Any] = {"input_ids": torch.tensor([ids])}
        if self._encoded is not None:
            inputs = {"decoder_input_ids": torch.tensor([ids]), "encoder_outputs": self._encoded}
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = rows
        output = self._network(**inputs, **self._cache, use_cache=True)
        self._cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        logits = output.logits[0, -rows:].float()
        if not logits.max() < torch.inf:
            if self._network.dtype == torch.float16:
                raise NonFiniteError(f"{OVERFLOW}; try --dtype bf16")
            raise NonFiniteError("the logits are not finite: check the weights and config.json")
        return logits.clamp(min=-1e30).numpy()  # A model may rule a token out with minus infinity.


def _tensor_bytes(value: Any) -> int:
    """Add up the tensors in a cache, however its family nests them."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    if isinstance(value, dict):
        return sum(map(_tensor_bytes, value.values()))
    return _tensor_bytes(vars(value)) if type(value).__name__.endswith(("Cache", "Layer")) else 0
