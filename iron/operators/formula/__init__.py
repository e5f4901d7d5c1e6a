"""Formulas: NumPy's arithmetic on Arrays, fused into steps that the rows unit interprets.

Read it in this order:

- `graph.py` says each NumPy call in the interpreter's opcodes.
- `fuse.py` is the pass. It collects a plan's arithmetic into graphs, and cuts those that are too large.
- `assemble.py` turns a graph into instructions, and lays out the core's memory.
- `task.py` shares the values out among the cores, and writes their commands and transfers.
- `trials.py` has the formulas that an image must get right, which between them use every opcode.
"""
