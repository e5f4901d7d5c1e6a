"""Benchmarks: times measured beside other libraries, and times modelled for the NPU."""
