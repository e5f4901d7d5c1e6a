"""Every error and warning that the library raises."""


class IronError(Exception):
    """Base class of all our errors."""


class IronValueError(IronError, ValueError):
    """A shape, size or option that we cannot take."""


class IronTypeError(IronError, TypeError):
    """An argument of the wrong type or dtype."""


class IronIndexError(IronValueError, IndexError):
    """An index or a slice beyond the end of an Array."""


class IronZeroDivisionError(IronValueError, ZeroDivisionError):
    """A division by zero among a program's int arguments."""


class NotAnArrayError(IronTypeError, AttributeError):
    """Something that a NumPy array has, and an iron.Array has not."""


class CheckpointError(IronValueError):
    """A checkpoint that is unsupported, incomplete or contradicts itself."""


class MissingLayerError(CheckpointError, KeyError):
    """A name that the checkpoint does not hold."""

    __str__ = Exception.__str__  # KeyError would quote the whole message


class UnsupportedModelError(CheckpointError):
    """A family of models that iron.llm does not run, though torch may."""


class UnsupportedSettingError(UnsupportedModelError):
    """A model of a family that iron.llm runs, with a setting that it does not implement."""


class ContextError(IronValueError):
    """More tokens than the context holds."""


class SchemaError(IronValueError):
    """A JSON schema, in the argument `owner`, that cannot constrain an answer."""

    def __init__(self, owner: str, reason: str) -> None:
        super().__init__(owner, reason)
        self.owner = owner

    def __str__(self) -> str:
        return "the {} cannot be used: {}".format(*self.args)


class NonFiniteError(IronError, ArithmeticError):
    """A model's logits hold NaN or Inf."""


class MissingDependencyError(IronError, ImportError):
    """An optional package that is not installed."""


class DesignError(IronValueError):
    """A dataflow design that breaks a hardware limit."""


class CacheError(IronError):
    """The cache folder cannot be used."""


class BuildError(IronError):
    """A compiler is missing, or it failed."""


class SimulationError(IronError):
    """`sim` caught something that would go wrong on the chip."""


class DeviceError(IronError):
    """The NPU is missing or unusable, or a run on it failed."""


class IronWarning(UserWarning):
    """Something ambiguous that we went ahead with."""
