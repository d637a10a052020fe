"""`decamp rules test`: timed scenarios, run through the production core."""

from decamp.simulator.ruletests.play import HistoryLine, Result
from decamp.simulator.ruletests.suite import Report, run_tests

__all__ = ["HistoryLine", "Report", "Result", "run_tests"]
