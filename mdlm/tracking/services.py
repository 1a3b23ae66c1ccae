"""Weights & Biases, TensorBoard and Aim. Each package is imported only when its tracker is opened."""

import importlib.util
import logging
import textwrap
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import yaml
from PIL import Image
from pydantic import Field

from mdlm.core.metrics import iter_metrics
from mdlm.errors import Positive, UserError
from mdlm.tracking.tracker import Run, Table, Tracker, as_text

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
        self.project = project
        self.entity = entity
        self.timeout = timeout
        self.patience = 2 * timeout + 30  # a short run may end before the first attempt to connect does

    def open(self, run: Run) -> None:
        import wandb

        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
        trouble = None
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
            log.warning(f"wandb had not uploaded all after {self.timeout:g} s. {self._how_to_upload()}")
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
        self.writer.add_text(name, textwrap.indent(text, "    "), step)  # as a code block, not as Markdown


class AimTracker(Tracker):
    """Writes to a repository on disk that many runs share."""

    def __init__(self, repo: str) -> None:
        require("aim", "tracker=aim")
        self.repo = Path(repo).expanduser()

    def open(self, run: Run) -> None:
        import aim

        hash_file = self.repo / ".aim" / "mdlm" / run.id  # Aim chooses its own ids
        earlier = hash_file.read_text() if hash_file.exists() else None
        repo = aim.Repo.from_path(str(self.repo), init=not aim.Repo.exists(str(self.repo)))
        resumed = earlier is not None and repo.run_exists(earlier)
        self.run = aim.Run(
            earlier if resumed else None,
            repo=repo,
            experiment=run.group,
            force_resume=resumed,  # a killed run leaves its lock behind
            system_tracking_interval=None,
            capture_terminal_logs=False,
        )
        hash_file.parent.mkdir(exist_ok=True)
        hash_file.write_text(self.run.hash)
        self.run.name = run.name
        self.run["config"] = dict(run.config)
        for tag in set(run.tags) - set(self.run.tags):
            self.run.add_tag(tag)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.track({name: float(value) for name, value in metrics.items()}, step=step)

    def table(self, step: int, name: str, table: Table) -> None:
        import aim

        self.run.track(aim.Text(as_text(table)), name, step=step)

    def image(self, step: int, name: str, picture: np.ndarray) -> None:
        import aim

        self.run.track(aim.Image(Image.fromarray(picture)), name, step=step)

    def close(self, failed: bool) -> None:
        self.run.close()


def require(package: str, needed_by: str) -> None:
    """Check that a package is installed, without the seconds that its import takes."""
    if importlib.util.find_spec(package) is None:
        name = package.replace("_", "-")
        raise UserError(f"{needed_by} needs the {name} package. Install it: pip install {name}")
