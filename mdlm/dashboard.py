"""Save a dashboard for training runs as a new view of a wandb project.

  mdlm dashboard entity=my-team
  mdlm dashboard entity=my-team project=ablations name=Muon
  mdlm dashboard entity=my-team dry_run=true                   list its sections; needs no key

entity   the wandb user or team (default: $WANDB_ENTITY)
project  as tracker.wandb.project in training (default: $WANDB_PROJECT, or else mdlm)
name     of the view
"""

import logging
from typing import Any

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked
from mdlm.errors import UserError

log = logging.getLogger("mdlm.dashboard")

_NORMS = ("grad_norm/", "update_norm/", "weight_norm/", "activation_rms/")
# The line plots of each section. A name that ends in / has a line for each bucket, source or layer.
_PLOTS = {
    "Loss": ["train/loss_smoothed", "train/loss", "train/loss_smoothed by tokens"],
    "NELBO": ["val/nelbo", "val/nelbo by tokens", "val/bits_per_byte"],
    "Reinforcement learning": ["train/reward", "val/reward", "train/kl", "train/entropy", "train/length"],
    "Preferences": ["train/preference_accuracy", "val/preference_accuracy", "val/chosen_gain"],
    "Distillation": ["val/agreement", "val/tokens_per_pass"],
    "Loss by masking rate": ["val/loss_by_rate/", "train/loss_by_rate/"],
    "Mixture": ["data/share/", "train/loss_by_source/", "data/seq_len", "data/batch_size"],
    "Optimiser health": ["train/grad_norm", "train/lr", "train/skipped_steps", *_NORMS],
    "Speed": ["perf/tokens_per_s", "perf/mfu", "perf/data_wait_share", "perf/peak_memory_bytes"],
}
_COMPARED_KEYS = ("optimizer._target_", "optimizer.lr", "masking._target_", "weighting._target_", "seed")


def main(config: Config) -> None:
    create(**checked(create, config))


def create(entity: str, project: str, name: str, dry_run: bool) -> None:
    # These are slow to import, and wandb_workspaces is optional.
    from mdlm.tracking.services import require

    require("wandb_workspaces", "mdlm dashboard")
    import wandb
    from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

    sections = [Section(name=title, panels=panels, is_open=True) for title, panels in _panels().items()]
    settings = WorkspaceSettings(x_axis="step")
    view = Workspace(entity=entity, project=project, name=name, sections=sections, settings=settings)
    for section in sections:
        log.info(f"{section.name}: {len(section.panels)} panels")
    if dry_run:
        return
    try:
        if not wandb.login(prompt=False, verify=False):
            raise UserError("Saving a dashboard needs wandb online. Run wandb login, or set WANDB_API_KEY.")
        view.save()
    except wandb.Error as error:
        raise UserError(
            f"wandb did not save the dashboard: {str(error).rstrip('.')}. Check the network, the key, "
            f"and that the project {entity}/{project} exists; its first run creates it."
        ) from None
    log.info(f"The dashboard is at {view.url}")


def _panels() -> dict[str, list[Any]]:
    import wandb_workspaces.reports.v2 as panels

    def line_plot(title: str) -> Any:
        metric, _, x = title.partition(" by ")
        lines = {"metric_regex": f"^{metric}.+"} if metric.endswith("/") else {"y": [metric]}
        log_y = metric in ("train/grad_norm", *_NORMS)
        return panels.LinePlot(title=title.rstrip("/"), x=x or "step", log_y=log_y, **lines)

    sections = {section: list(map(line_plot, titles)) for section, titles in _PLOTS.items()}
    sections["Text"] = [
        panels.WeavePanelSummaryTable(table_name=name)
        for name in ("samples", "reconstruction", "completions")
    ]
    final = panels.SummaryMetric("val/nelbo")
    axes = [*map(panels.Config, _COMPARED_KEYS), final]
    sections["Sweep comparison"] = [
        panels.BarPlot(title="final val/nelbo", metrics=["val/nelbo"]),
        panels.ScatterPlot(title="Learning rate", x=panels.Config("optimizer.lr"), y=final, log_x=True),
        panels.ParallelCoordinatesPlot(
            columns=[panels.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes]
        ),
        panels.RunComparer(diff_only=True),
    ]
    return sections


if __name__ == "__main__":
    run("dashboard", main, __doc__, literal=["entity", "project", "name"])
