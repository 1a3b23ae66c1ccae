"""Aim, in a repository on disk that many runs share."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from mdlm.tracking.tracker import Run, Table, Tracker, as_text, require


class AimTracker(Tracker):
    def __init__(self, repo: str) -> None:
        require("aim", "tracker=aim")
        self.repo = Path(repo).expanduser()

    def open(self, run: Run) -> None:
        import aim

        known_as = self.repo / ".aim" / "mdlm" / run.id  # Aim chooses its own ids
        earlier = known_as.read_text() if known_as.exists() else None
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
        known_as.parent.mkdir(exist_ok=True)
        known_as.write_text(self.run.hash)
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
