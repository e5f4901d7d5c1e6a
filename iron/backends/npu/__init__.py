"""The NPU back end: Peano and aiecc build, and XRT runs.

`build.design_entries` gives a bundle's contents, and `findings.npu_findings` the NPU's state. They are not
imported here, since every process looks at `hardware` for its default target.
"""

from iron.backends.npu.errors import DispatchError, MissingBuildError, WrongImageError

__all__ = ["DispatchError", "MissingBuildError", "WrongImageError"]
