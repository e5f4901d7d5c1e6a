"""Another name for iron.checkpoints.readers, which programs and pickles use."""

from iron.formats.aliases import alias

alias(__name__, "autoround", "awq", "base", "compressed_tensors", "fp8", "gptq")
