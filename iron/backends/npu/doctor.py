"""Another name for iron.backends.doctor, which programs use."""

from iron.backends.doctor import diagnose
from iron.backends.npu.findings import Finding, Status

__all__ = ["Finding", "Status", "diagnose"]
