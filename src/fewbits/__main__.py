"""`python -m fewbits`."""

from fewbits.cli import run

run()
