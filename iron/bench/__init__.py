"""Benchmarks: times measured on `cpu` beside other libraries, and times modelled for the NPU."""

SHAPE = (4096, 4096)  # the size at which the targets hold
