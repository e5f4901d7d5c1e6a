"""Another name for iron.checkpoints.folder, which programs and pickles use."""

from iron.formats.aliases import alias

alias(__name__)
