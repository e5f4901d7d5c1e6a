"""Another name for iron.checkpoints.safetensors, which programs and pickles use."""

from iron.formats.aliases import alias

alias(__name__)
