"""The NPU back end: Peano and aiecc build, XRT runs, and a ladder of fallbacks catches their faults.

Only its errors are here, since every process imports `hardware` to find its default target.
"""

from iron.errors import BuildError, DeviceError


class MissingBuildError(BuildError):
    """There is no toolchain here, and no imported bundle holds what is needed."""


class DispatchError(DeviceError):
    """A dispatch could not start or did not complete. That says nothing about the image's arithmetic."""


class RunError(DispatchError):
    """The NPU had the image and the buffers, and then refused the dispatch, failed it or timed out."""

    dispatch: int | None = None  # This is its index among the dispatches and host steps of its call.


class WrongImageError(DeviceError):
    """An image ran to completion, and its results were wrong."""
