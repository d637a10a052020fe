"""Counts, and exits with the code that it is given."""

import sys

import witness

for step in witness.steps():
    witness.tell(step)
sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
