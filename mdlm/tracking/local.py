"""The two trackers that every run has: its folder, and the terminal."""

import datetime
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from mdlm.core import console
from mdlm.core.metrics import METRICS, iter_metrics
from mdlm.core.outputs import write_whole
from mdlm.tracking import curves
from mdlm.tracking.tracker import SEPARATOR, Run, Table, Tracker, as_text

DIAGNOSTICS = "diagnostics"  # the subfolder for their tables and files
_WRITTEN = ".written"  # lists the samples and tables that the run wrote; any others are someone else's
_STEP_FILE = re.compile(r"\w+/step_(\d{8,})\w*\.(txt|png)")
_REDRAW_SECONDS = 300


class LocalTracker(Tracker):
    """Writes metrics.jsonl, curves.png, samples/ and the tables of diagnostics."""

    def open(self, run: Run) -> None:
        """Drop whatever the run recorded after its checkpoint, since those steps are run again."""
        self.folder = run.folder
        self.curves = curves.Curves()
        write_whole(self.folder / METRICS, self._lines_up_to(run.done_steps))
        self._drop_files_after(run.done_steps)
        (self.folder / "samples").mkdir(exist_ok=True)
        self.drawn_at = time.monotonic()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        record = {"step": step, **finite}
        with (self.folder / METRICS).open("ab") as file:
            file.write(_line(record))
        self.curves.add(record)
        if time.monotonic() - self.drawn_at > _REDRAW_SECONDS:
            self._draw()

    def table(self, step: int, name: str, table: Table) -> None:
        file = self._new_file(f"{DIAGNOSTICS}/step_{step:08}_{name}.txt")
        file.write_text(as_text(table) + "\n", encoding="utf-8")

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        text = SEPARATOR.join(prompt + continuation for prompt, continuation in samples)
        self._new_file(f"samples/step_{step:08}.txt").write_text(text + "\n", encoding="utf-8")

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        Image.fromarray(picture).save(self._new_file(f"{name}/step_{step:08}.png"))

    def close(self, failed: bool) -> None:
        with suppress(OSError):  # on a full disk, the error that ended the run is the one to show
            self._draw()

    def _lines_up_to(self, step: int) -> Iterator[bytes]:
        """Yield the stored records up to that step one at a time, and add them to the curves."""
        for record in iter_metrics(self.folder):
            if record["step"] <= step:
                self.curves.add(record)
                yield _line(record)

    def _drop_files_after(self, step: int) -> None:
        listing = self.folder / _WRITTEN
        kept = []
        for name in listing.read_text().splitlines() if listing.exists() else []:
            match = _STEP_FILE.fullmatch(name)
            if match and int(match[1]) > step:
                (self.folder / name).unlink(missing_ok=True)
            else:
                kept.append(f"{name}\n")
        write_whole(listing, "".join(kept))

    def _new_file(self, name: str) -> Path:
        file = self.folder / name
        file.parent.mkdir(exist_ok=True)
        while file.exists():
            file = file.with_stem(f"{file.stem}_new")
        with (self.folder / _WRITTEN).open("a") as listing:
            listing.write(f"{file.relative_to(self.folder).as_posix()}\n")
        return file

    def _draw(self) -> None:
        if self.curves.last:
            curves.draw_curves(self.curves, self.folder / "curves.png")
        self.drawn_at = time.monotonic()


def _line(record: Mapping[str, float | None]) -> bytes:
    return json.dumps(record).encode() + b"\n"


class TerminalTracker(Tracker):
    """Shows a progress bar in a terminal, and prints plain lines anywhere else."""

    def __init__(self, done_steps: int, steps: int, tokens: int) -> None:
        self.steps = steps
        self.tokens = tokens
        columns = (
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = Progress(*columns, console=console.out, refresh_per_second=2)
        self.task = self.bar.add_task("starting", total=steps, completed=done_steps)

    def open(self, run: Run) -> None:
        if console.out.is_terminal:
            self.bar.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        speed = metrics["perf/tokens_per_s"]
        loss = metrics.get("train/loss_without_tail", metrics["train/loss"])  # of chat, the answers'
        status = f"loss {loss:.3f}  {speed:,.0f} tokens/s"
        if "train/reward" in metrics:
            status = (
                f"reward {metrics['train/reward']:.3f}  KL {metrics['train/kl']:.4f}  {speed:,.0f} tokens/s"
            )
        if "perf/mfu" in metrics:
            status += f"  MFU {metrics['perf/mfu']:.0%}"
        status += f"  {datetime.timedelta(seconds=round((self.tokens - metrics['tokens']) / speed))} left"
        if skipped := metrics["train/skipped_steps"]:
            status += f"  {skipped} skipped"
        self.bar.update(self.task, completed=step, description=status)
        if not console.out.is_terminal:
            console.out.print(f"step {step}/{self.steps}  {status}")
        if "val/nelbo" in metrics:
            line = f"step {step}/{self.steps}  val/nelbo {metrics['val/nelbo']:.4f}"
            if "val/nelbo_stderr" in metrics:
                line += f" ± {metrics['val/nelbo_stderr']:.4f}"
            if "val/bits_per_byte" in metrics:
                line += f"  {metrics['val/bits_per_byte']:.3f} bits/byte"
            console.out.print(line, style="bold")
        if scores := [
            f"{name} {metrics[name]:.3f}"
            for name in curves.SCORES
            if name.startswith("val/") and name in metrics
        ]:
            console.out.print(f"step {step}/{self.steps}  {'  '.join(scores)}", style="bold")

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        for prompt, continuation in samples:
            console.out.print(f"--- sample at step {step} ---", style="dim")
            # A model can write any byte, and the terminal would obey an escape sequence.
            console.out.print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", prompt + continuation))

    def close(self, failed: bool) -> None:
        if console.out.is_terminal:
            self.bar.stop()
