"""The NPU back end: Peano and aiecc build, and XRT runs.

Only its errors are here, since every process imports `hardware` to find its default target.
"""

from iron.errors import BuildError, DeviceError


class MissingBuildError(BuildError):
    """There is no toolchain here, and no imported bundle holds what is needed."""


class DispatchError(DeviceError):
    """A dispatch could not start or did not complete. That says nothing about the image's arithmetic."""


class WrongImageError(DeviceError):
    """An image ran to completion on its trial, and disagreed with the reference."""
