"""Compare the arms of a sweep: tables and figures for a paper, with 95% intervals over seeds.

  mdlm report sweep=multirun/optimizers output=report/
  mdlm report sweep=multirun/optimizers baseline=optimizer=adamw target=2.1
  mdlm report sweep=runs/ metric=perf/tokens_per_s maximize=true

sweep     any folder of run folders
output    a folder (default: report/ in the sweep's)
baseline  the arm that the others are paired with, by its name in the table or by key=value,key=value
metric    any of metrics.jsonl (default: val/nelbo, or post-training's score); maximize=true if higher is better
target    count the tokens until the metric gets here (default: the baseline's worst final value)

docs/sweeps.md explains the figures.
"""

import logging
from pathlib import Path

from pydantic import FiniteFloat
from rich import box
from rich.table import Column, Table

from mdlm.config import command
from mdlm.config.instantiate import checked
from mdlm.core import console

log = logging.getLogger("mdlm.report")


def report(
    sweep: str,
    output: str | None,
    baseline: str | None,
    metric: str | None,
    maximize: bool | None,
    target: FiniteFloat | None,
) -> None:
    from mdlm.reports import compare, find_runs, tables, write_report  # scipy, which --help need not wait for

    comparison = compare(find_runs(sweep), metric, baseline, target, maximize)
    files = write_report(comparison, output or Path(sweep) / "report")
    header, *rows = tables.main_table(comparison)
    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    if not console.out.is_terminal:
        console.out.width = 1000  # a log has no edge to wrap at
    console.out.print(table)
    for caveat in tables.caveats(comparison):
        log.info(f"- {caveat}")
    log.info(
        f"Wrote {files[0]}, and beside it the tables as CSV and LaTeX, and the figures as PNG, PDF and SVG."
    )


def main(config: command.Config) -> None:
    report(**checked(report, config))


if __name__ == "__main__":
    command.run("report", main, __doc__, literal=["sweep", "output", "baseline", "metric"])
