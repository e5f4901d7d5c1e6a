"""`python -m iron`."""

from iron.cli import main

main(prog_name="iron")
