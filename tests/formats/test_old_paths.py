import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("old", "name", "new"),
    [
        ("", "load_weights", ""),
        (".checkpoint", "Checkpoint", ""),
        (".safetensors", "StoredTensor", ".safetensors"),
        (".readers.base", "LayerInfo", ""),
        (".readers.gptq", "GPTQReader", ".readers.gptq"),
    ],
)
def test_the_readers_still_import_from_formats(old, name, new):
    """In a new process, since the order of imports matters."""
    script = (
        f"from iron.formats{old} import {name} as old; import iron.checkpoints{new} as new, iron.formats; "
        f"assert old is new.{name} is iron.formats{old}.{name}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
