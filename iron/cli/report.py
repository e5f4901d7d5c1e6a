"""The report of `iron doctor --report`: all that a bug report needs, and no path of the user's."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iron.backends import cache, npu_backend
from iron.backends.doctor import Finding
from iron.backends.npu import build, hardware
from iron.backends.npu.toolchain import Toolchain, find_toolchain
from iron.dataflow import Image
from iron.errors import IronError
from iron.paths import KERNELS
from iron.version import __version__

if TYPE_CHECKING:
    from iron.llm import Model

_PROMPT_TOKENS = 129  # They make a block of 128, and one token.
_SIZES = ("family", "layers", "hidden", "intermediate", "heads", "kv_heads", "head_size", "vocabulary")
_PATH = re.compile(r"(?<![\w>)])(?:~|\.{1,2})?(?:/[^\s/'\"`,;:()]+)+")
_PRIVATE_LINE = re.compile(r"^(Command|Full log): .*\n?", re.MULTILINE)


def machine_report(findings: Sequence[Finding], target: str) -> dict[str, Any]:
    concessions = npu_backend().ladder(target).concessions().made
    return {
        "version": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "target": target,
        "driver": hardware.driver_version(),
        "xrt": hardware.xrt_version(),
        "toolchains": build.usable_identities(),
        "findings": [asdict(finding) for finding in findings],
        "given_up": [{"rung": each.rung, "what": each.what, "why": each.why} for each in concessions],
    }


def model_report(model: "Model") -> dict[str, Any]:
    """Run the model, and with that its checks. A failure goes into the report, which is then needed most."""
    report: dict[str, Any] = {name: getattr(model.config, name) for name in _SIZES}
    report["weights"] = model.weights
    tokens = min(_PROMPT_TOKENS, model.context)
    try:
        model.warm_up()
        if model.backend == "npu":
            report["prompt_tokens"] = tokens
            report["passes"] = [[asdict(step) for step in steps] for steps in model.measure(tokens)]
    except IronError as error:
        report["error"] = str(error)
    report["backend"] = model.backend
    report["images"] = image_sizes(design.image for design in model.designs())
    return report


def image_sizes(images: Iterable[Image]) -> list[dict[str, Any]]:
    """Give the sizes of each core as Peano linked it, or None for an image that is not built."""
    rows = []
    for image in dict.fromkeys(images):
        built = npu_backend().find_build(image)
        rows.append({"image": image.name, "cores": built.sizes if built else None})
    return rows


def without_paths(report: Any, model: str | None) -> Any:
    """Replace every path in the report's texts. Known folders go first, since they may hold spaces."""
    known = [cache.cache_dir(), KERNELS.parent, sys.prefix, os.path.expanduser("~"), Path.cwd(), *sys.path]
    if isinstance(toolchain := find_toolchain(), Toolchain):
        known += [toolchain.mlir_aie.root, toolchain.peano.root, toolchain.xclbinutil]
    if model and os.path.exists(model):
        known.append(os.path.abspath(model))
    folders = sorted({str(path) for path in known if len(Path(str(path)).parts) > 1}, key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [*map(clean, value)]
        if not isinstance(value, str):
            return value
        for folder in folders:
            value = value.replace(folder, "/folder")
        return _PATH.sub(_anonymous, _PRIVATE_LINE.sub("", value))

    return clean(report)


def _anonymous(match: re.Match[str]) -> str:
    """Keep what is the same on every machine: the system's own paths, and the names of source files."""
    if match[0].startswith(("/dev/", "/etc/", "/opt/xilinx/", "/usr/lib", "/usr/bin/")):
        return match[0]
    path = Path(match[0])
    return f"<path>/{path.name}" if path.suffix in (".cc", ".h", ".hpp", ".mlir") else "<path>"
