"""From a folder of runs to a comparison of its arms, and from that to tables and plots. Nothing here needs torch."""

from mdlm.reports.comparison import Comparison, compare, estimate
from mdlm.reports.files import write_report
from mdlm.reports.runs import Run, find_runs

__all__ = ["Comparison", "Run", "compare", "estimate", "find_runs", "write_report"]
