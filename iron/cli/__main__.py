"""`python -m iron.cli`."""

from iron.cli import main

main(prog_name="iron")
