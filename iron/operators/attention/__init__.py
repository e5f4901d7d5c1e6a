"""Attention over a cache of keys and values. docs/attention.md explains the design.

- `op.py` is the operator, `operands.py` checks what it is given, and `reference.py` judges the result.
- `layout.py` chooses the sizes that the kernels are built for, so that the work fits a core.
- `unit.py` wires the cores in teams, and has the loop nest that they all run.
- `design.py` shares a call out among the teams, and writes their commands and transfers.
"""
