"""Writes a report's folder."""

import warnings
from pathlib import Path

from mdlm.core import outputs
from mdlm.errors import UserError
from mdlm.reports import latex, tables
from mdlm.reports.comparison import Comparison
from mdlm.reports.labels import metric_label

_FIGURES = ("final", "difference", "curves", "curves_by_time", "curves_difference", "learning_rate")
_FORMATS = ("png", "pdf", "svg")
_FILES = ["report.md", "results.csv", "runs.csv", "table.tex"]
_FILES += [f"{name}.{suffix}" for name in _FIGURES for suffix in _FORMATS]


def write_report(comparison: Comparison, output: str | Path) -> list[Path]:
    """Write the tables and plots into the folder `output`, where they replace only an earlier report's."""
    from mdlm.reports import plots  # matplotlib, which reading runs does not need

    folder = outputs.writable_folder(output, "output")
    page = folder / "report.md"
    existing = [folder / name for name in _FILES if (folder / name).exists()]
    listed = page.read_text("utf-8", "replace") if page.is_file() else ""
    for file in existing:
        # A report links its own figures, so that a user's final.pdf is never taken for one.
        is_listed = file.suffix in (".md", ".csv") or f"({file.name})" in listed
        if not (listed.startswith(tables.HEADER) and is_listed):
            raise UserError(f"{file} is not an earlier result of this command. Name another output.")
    figures = dict(plots.figures(comparison))
    header, *body = tables.main_table(comparison)
    header = [metric_label(name) if name == comparison.metric else name for name in header]
    texts = {
        "report.md": tables.markdown(comparison, figures),
        "results.csv": tables.results_csv(comparison),
        "runs.csv": tables.runs_csv(comparison),
        "table.tex": latex.tabular([header, *body]),
    }
    pictures = {
        folder / f"{name}.{suffix}": figure for name, figure in figures.items() for suffix in _FORMATS
    }
    with outputs.writing(folder, "output"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        folder.mkdir(parents=True, exist_ok=True)
        for file in existing:  # an earlier plot would pass for this report's
            file.unlink()
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode(errors="replace"))
        for path, figure in pictures.items():
            plots.save(figure, path)
    return [*(folder / name for name in texts), *pictures]
