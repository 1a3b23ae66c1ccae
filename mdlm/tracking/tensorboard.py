"""TensorBoard event files, in the run folder."""

import textwrap
from collections.abc import Mapping

import numpy as np
import yaml

from mdlm.tracking.tracker import Run, Table, Tracker, as_text, require


class TensorBoardTracker(Tracker):
    def __init__(self) -> None:
        require("tensorboard", "tracker=tensorboard")

    def open(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what an interrupted run logged after its last checkpoint.
        self.writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.done_steps + 1)
        self._text(run.done_steps + 1, "config", yaml.safe_dump(dict(run.config), sort_keys=False))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def table(self, step: int, name: str, table: Table) -> None:
        self._text(step, name, as_text(table))

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        self.writer.add_image(name, picture, step, dataformats="HW")

    def close(self, failed: bool) -> None:
        self.writer.close()

    def _text(self, step: int, name: str, text: str) -> None:
        self.writer.add_text(
            name, textwrap.indent(text, "    "), step
        )  # a code block, or it is read as Markdown
