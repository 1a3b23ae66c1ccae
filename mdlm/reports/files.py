"""The report's folder. Only files of an earlier report are ever replaced."""

import io
import warnings
from pathlib import Path

from mdlm.core import outputs
from mdlm.reports import tables
from mdlm.reports.comparison import Comparison

_MAKER = "mdlm report"
_MARKS = {"results.csv": ",seeds_missing,", "runs.csv": ",seed,status,metric,final,"} | dict.fromkeys(
    ("report.md", "final.png", "curves.png", "learning_rate.png"), _MAKER
)


def write_report(comparison: Comparison, output: str | Path) -> list[Path]:
    from mdlm.reports import plots

    folder = Path(output).expanduser()
    for name, mark in _MARKS.items():
        outputs.claim(str(folder / name), "output", mark.encode())
    contents = {}
    for name, figure in plots.figures(comparison):
        with io.BytesIO() as image, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(image, format="png", dpi=130, metadata={"Software": _MAKER})
            contents[name] = image.getvalue()
    texts = {
        "report.md": f"<!-- Written by {_MAKER}. -->\n{tables.markdown(comparison, contents)}",
        "results.csv": tables.results_csv(comparison),
        "runs.csv": tables.runs_csv(comparison),
    }
    contents |= {name: text.encode(errors="replace") for name, text in texts.items()}
    for name in _MARKS:
        if name in contents:
            (folder / name).write_bytes(contents[name])
        else:  # an earlier report's, which would pass for this one's
            (folder / name).unlink(missing_ok=True)
    return [folder / name for name in _MARKS if name in contents]
