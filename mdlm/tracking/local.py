"""The run folder's own record: metrics.jsonl, curves.png, samples/ and tables."""

import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from mdlm.core.metrics import METRICS, iter_metrics, parse_record
from mdlm.core.outputs import write_whole
from mdlm.tracking import curves
from mdlm.tracking.tracker import Run, Table, Tracker, as_text

DIAGNOSTICS = "diagnostics"  # the subfolder for their tables and files
WRITTEN = ".written"  # lists the samples and tables that the run wrote; any others are someone else's
_STEP_FILE = re.compile(r"\w+/step_(\d{8,})\w*\.(txt|png)")
_REDRAW_SECONDS = 300


class LocalTracker(Tracker):
    def open(self, run: Run) -> None:
        """Whatever the run recorded after the last step that counts is dropped."""
        self.run_dir, self.path = run.folder, run.folder / METRICS
        self.curves = curves.Curves()
        last_logged = self._drop_metrics_after(run.done_steps)
        self._drop_files_after(run.done_steps, last_logged)
        (self.run_dir / "samples").mkdir(exist_ok=True)
        self.drawn = time.monotonic()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        record = {"step": step} | {
            name: value if math.isfinite(value) else None for name, value in metrics.items()
        }
        with self.path.open("ab") as file:
            file.write(_line(record))
        self.curves.add(record)
        if time.monotonic() - self.drawn > _REDRAW_SECONDS:
            self._draw()

    def table(self, step: int, name: str, table: Table) -> None:
        file = self._new_file(f"{DIAGNOSTICS}/step_{step:08}_{name}.txt")
        file.write_text(as_text(table) + "\n", encoding="utf-8")

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        text = f"\n{'-' * 40}\n".join(prompt + continuation for prompt, continuation in samples)
        self._new_file(f"samples/step_{step:08}.txt").write_text(text + "\n", encoding="utf-8")

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        Image.fromarray(picture).save(self._new_file(f"{name}/step_{step:08}.png"))

    def close(self, failed: bool) -> None:
        with suppress(OSError):  # on a full disk, the error that ended the run is the one to show
            self._draw()

    def _drop_metrics_after(self, done_steps: int) -> int:
        """Return the last step that had been logged."""
        self.path.touch()
        last_logged = kept_bytes = read_bytes = 0
        is_clean = True
        with self.path.open("rb") as file:
            for line in file:
                read_bytes += len(line)
                if not (record := parse_record(line)) or not line.endswith(b"}\n"):
                    is_clean = False
                    break
                last_logged = record["step"]
                if record["step"] <= done_steps:
                    self.curves.add(record)
                    kept_bytes = read_bytes
        if is_clean:
            os.truncate(self.path, kept_bytes)
            return last_logged
        # A crash tore a line, or the file was edited.
        write_whole(self.path, map(_line, iter_metrics(self.run_dir)))
        self.curves = curves.Curves()
        return self._drop_metrics_after(done_steps)

    def _drop_files_after(self, done_steps: int, last_logged: int) -> None:
        listing = self.run_dir / WRITTEN
        if listing.exists():
            names = listing.read_text().splitlines()
        else:  # release 0.1.0 kept no list
            files = [*self.run_dir.glob("samples/*"), *self.run_dir.glob(f"{DIAGNOSTICS}/*")]
            names = [file.relative_to(self.run_dir).as_posix() for file in files]
            names = [name for name in names if 0 < _step_in(name) <= last_logged]
        for name in names:
            if _step_in(name) > done_steps:
                (self.run_dir / name).unlink(missing_ok=True)
        write_whole(listing, "".join(f"{name}\n" for name in names if _step_in(name) <= done_steps))

    def _new_file(self, name: str) -> Path:
        file = self.run_dir / name
        file.parent.mkdir(exist_ok=True)
        while file.exists():
            file = file.with_stem(f"{file.stem}_new")
        with (self.run_dir / WRITTEN).open("a") as listing:
            listing.write(f"{file.relative_to(self.run_dir).as_posix()}\n")
        return file

    def _draw(self) -> None:
        if self.curves.last:
            curves.draw_curves(self.curves, self.run_dir / "curves.png")
        self.drawn = time.monotonic()


def _step_in(name: str) -> int:
    found = _STEP_FILE.fullmatch(name)
    return int(found[1]) if found else 0


def _line(record: Mapping[str, float | None]) -> bytes:
    return json.dumps(record).encode() + b"\n"
