"""From a folder of runs to a comparison of its arms, and from that to tables and plots. Nothing here needs torch."""

from mdlm.reports.comparison import Arm, Comparison, Row, compare
from mdlm.reports.files import write_report
from mdlm.reports.intervals import Estimate, estimate
from mdlm.reports.runs import Run, find_runs

__all__ = ["Arm", "Comparison", "Estimate", "Row", "Run", "compare", "estimate", "find_runs", "write_report"]
