"""Weights & Biases."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field

from mdlm.core.metrics import iter_metrics
from mdlm.errors import Positive
from mdlm.tracking.tracker import Run, Table, Tracker, require

log = logging.getLogger(__name__)

_LONGEST_TAG = 64
_BUFFERED = 64  # logged steps, at most, in the 32 KiB that wandb holds back from its file


class WandbTracker(Tracker):
    def __init__(
        self,
        project: Annotated[str, Field(pattern=r"^[^/\\#?%:,]+$", max_length=128)],
        entity: str | None,
        timeout: Positive,
    ) -> None:
        require("wandb", "tracker=wandb")
        self.project, self.entity, self.timeout = project, entity, timeout
        self.patience = 2 * timeout + 30  # a short run may end before the first attempt to connect does

    def open(self, run: Run) -> None:
        import wandb

        mode, trouble = wandb.setup(wandb.Settings(silent=True)).settings.mode, None
        try:
            if mode != "online" or wandb.login(prompt=False, verify=False):
                self.run = self._start(run, mode)
            else:
                trouble = "it has no key. Run wandb login, or set WANDB_API_KEY"
        except wandb.Error as error:
            trouble = " ".join(str(error).split()).rstrip(".")
            wandb.teardown(exit_code=1)  # or the failed attempt would keep hold of the id
        if trouble:
            self.run = self._start(run, "offline")
            log.warning(f"wandb is offline: {trouble}. {self._how_to_upload()}")
        elif mode == "online":
            log.info(f"wandb: {self.run.url}")
        # wandb drops whatever is logged below its own last step, as a resume would. So ours is a metric.
        self.run.define_metric("step", hidden=True)
        self.run.define_metric("*", step_metric="step")
        self.unfinished = run.folder / ".wandb_unfinished"
        if self.unfinished.exists():  # the last start was killed, and took wandb's buffer with it
            kept = (record for record in iter_metrics(run.folder) if record["step"] <= run.done_steps)
            for record in deque(kept, _BUFFERED):
                self.run.log(record)
        self.unfinished.touch()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log({"step": step, **metrics})

    def table(self, step: int, name: str, table: Table) -> None:
        import wandb

        rows = [[step, *row.values()] for row in table]
        self.run.log({"step": step, name: wandb.Table(columns=["step", *table[0]], data=rows)})

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        import wandb

        self.run.log({"step": step, name: wandb.Image(Image.fromarray(picture))})

    def close(self, failed: bool) -> None:
        import wandb

        try:
            self.run.finish(exit_code=int(failed))
            self.unfinished.unlink()
        except TimeoutError:
            log.warning(
                f"wandb had not uploaded everything after {self.timeout:g} s. {self._how_to_upload()}"
            )
        finally:
            if wandb.run is None:  # the next arm of a sweep gets a new service, should this one have died
                wandb.teardown()

    def _start(self, run: Run, mode: Any) -> Any:
        import wandb

        settings = wandb.Settings(
            init_timeout=self.timeout,
            finish_timeout=self.timeout,
            finish_timeout_raises=True,
            silent=True,
            console="off",
            x_disable_meta=True,  # it would upload the command line as typed, secrets included
        )
        return wandb.init(
            mode=mode,
            project=self.project,
            entity=self.entity,
            id=run.id,
            resume="allow",
            reinit="create_new",  # in a sweep, the arm before may have been left unfinished
            name=run.name,
            group=run.group,
            tags=[tag[:_LONGEST_TAG] for tag in run.tags if tag],
            config=dict(run.config),
            dir=run.folder,
            settings=settings,
        )

    def _how_to_upload(self) -> str:
        return f"To upload the run later: wandb sync {self.run.settings.sync_dir}"
