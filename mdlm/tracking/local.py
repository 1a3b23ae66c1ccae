"""The run folder's own record: metrics.jsonl, curves.png, samples/ and tables."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from mdlm.metrics import METRICS, read_metrics
from mdlm.tracking.tracker import Run, Table, Tracker, as_text

DIAGNOSTICS = "diagnostics"  # the subfolder for their tables and files
_STEP = "step_" + "[0-9]" * 8
_REDRAW_SECONDS = 300


class LocalTracker(Tracker):
    def open(self, run: Run) -> None:
        """Whatever was recorded after the last step that counts is dropped."""
        run_dir, done_steps = run.folder, run.done_steps
        self.run_dir, self.path = run_dir, run_dir / METRICS
        self.path.touch()
        kept = "".join(_line(record) for record in read_metrics(run_dir) if record["step"] <= done_steps)
        if self.path.read_bytes().startswith(kept.encode()):
            os.truncate(self.path, len(kept))  # which a kill cannot leave half done
        else:  # it was damaged or edited
            self.path.write_text(kept)
        (run_dir / "samples").mkdir(exist_ok=True)
        patterns = f"samples/{_STEP}.txt", f"samples/{_STEP}.png", f"{DIAGNOSTICS}/{_STEP}_*.txt"
        for file in [file for pattern in patterns for file in run_dir.glob(pattern)]:
            if int(file.stem.split("_")[1]) > done_steps:
                file.unlink()
        self.drawn = time.monotonic()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.path.open("a") as file:
            file.write(_line({"step": step} | finite))
        if time.monotonic() - self.drawn > _REDRAW_SECONDS:
            self._draw()

    def table(self, step: int, name: str, table: Table) -> None:
        file = self.run_dir / DIAGNOSTICS / f"step_{step:08}_{name}.txt"
        file.parent.mkdir(exist_ok=True)
        file.write_text(as_text(table) + "\n", encoding="utf-8")

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        text = f"\n{'-' * 40}\n".join(prompt + continuation for prompt, continuation in samples)
        (self.run_dir / "samples" / f"step_{step:08}.txt").write_text(text + "\n", encoding="utf-8")

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        folder = self.run_dir / name
        folder.mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / f"step_{step:08}.png")

    def close(self, failed: bool) -> None:
        with suppress(OSError):  # on a full disk, the error that ended the run is the one to show
            self._draw()

    def _draw(self) -> None:
        from mdlm.tracking.curves import draw_curves

        if records := read_metrics(self.run_dir):
            draw_curves(records, self.run_dir / "curves.png")
        self.drawn = time.monotonic()


def _line(record: Mapping[str, float | None]) -> str:
    return json.dumps(record) + "\n"
