"""The rows unit: one kind of core that RMSNorm, GLU, RoPE, Add, Cast and the quantizers all share.

Read it in this order:

- `unit.py` has the core: the routines that it may hold, the command that it obeys, and its loop nest.
- `work.py` has `RowWork`, in which an operator says what it wants done, and fits that into the core's memory.
- `task.py` shares the work out among the cores, and writes their commands and transfers.
- `interpreter.py` has a second kind of core, which runs formulas and shares the first one's inputs.
- `elementwise.py` lets a user's own kernel be a routine.
"""
