"""Whole language models: measured beside llama.cpp, profiled, and modelled for the NPU."""
