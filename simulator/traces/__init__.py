"""Reads traces of machines joining and leaving, in published and exported formats."""

from pathlib import Path

from decamp.simulator.traces.csv_reader import Sheet, read_text
from decamp.simulator.traces.faults import read_faults
from decamp.simulator.traces.tables import read_table
from decamp.simulator.traces.trace import Life, Trace

__all__ = ["Life", "Trace", "read_trace"]


def read_trace(path: Path, *, fleet_size: int | None = None) -> Trace:
    """Read a trace, detecting its format. Raises DocumentError with the line and the cause.

    `fleet_size` is for a record of faults, which leaves out the machines that had none.
    """
    text = read_text(path)
    if text.lstrip().startswith(("[", "{")):
        return read_faults(str(path), text, fleet_size)
    return read_table(Sheet(str(path), text))
