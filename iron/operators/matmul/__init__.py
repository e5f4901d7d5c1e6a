"""What the three matmuls share. docs/matmuls.md explains the design.

- `layout.py` defines the records in which cores take weights, and `records.py` writes and reads them.
- `packed.py` has `PackedWeight`, which is what `repack` returns.
- `design.py` turns one product into steps, and `unit.py` chooses the kernels of their cores,
  which `iron/dataflow/patterns/matmul.py` wires. `size.py` estimates how many fit.
- `base.py` has the operators' base classes, which `accuracy.py` and `trials.py` help to check.
"""
