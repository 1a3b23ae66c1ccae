"""A progress bar in a terminal, and plain lines anywhere else."""

import datetime
import re
from collections.abc import Mapping, Sequence

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from mdlm.core import console
from mdlm.tracking.tracker import Tracker


class TerminalTracker(Tracker):
    def __init__(self, done_steps: int, steps: int, tokens: int) -> None:
        self.steps, self.tokens = steps, tokens
        columns = (
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = Progress(
            *columns, console=console.out, refresh_per_second=2, disable=not console.out.is_terminal
        )
        self.task = self.bar.add_task("starting", total=steps, completed=done_steps)
        if not self.bar.disable:
            self.bar.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        speed = metrics["perf/tokens_per_s"]
        left = datetime.timedelta(seconds=round((self.tokens - metrics["tokens"]) / speed))
        mfu = f"  MFU {metrics['perf/mfu']:.0%}" if "perf/mfu" in metrics else ""
        loss = metrics.get("train/loss_without_tail", metrics["train/loss"])  # of chat, the answers'
        status = f"loss {loss:.3f}  {speed:,.0f} tokens/s{mfu}  {left} left"
        if skipped := metrics["train/skipped_steps"]:
            status += f"  {skipped} skipped"
        self.bar.update(self.task, completed=step, description=status)
        if self.bar.disable:
            console.out.print(f"step {step}/{self.steps}  {status}")
        if "val/nelbo" in metrics:
            line = f"step {step}/{self.steps}  val/nelbo {metrics['val/nelbo']:.4f}"
            line += f" ± {metrics['val/nelbo_stderr']:.4f}" if "val/nelbo_stderr" in metrics else ""
            line += (
                f"  {metrics['val/bits_per_byte']:.3f} bits/byte" if "val/bits_per_byte" in metrics else ""
            )
            console.out.print(line, style="bold")

    def samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        for prompt, continuation in samples:
            console.out.print(f"--- sample at step {step} ---", style="dim")
            # A model can write any byte, and the terminal would obey an escape sequence.
            console.out.print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", prompt + continuation))

    def close(self, failed: bool) -> None:
        if not self.bar.disable:
            self.bar.stop()
