"""The wandb dashboard."""

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

_BOUND = "val/nelbo"
_KNOBS = ("optimizer._target_", "optimizer.lr", "masking._target_", "weighting._target_", "seed")


def dashboard(entity: str, project: str, name: str) -> workspaces.Workspace:
    sections = {
        "Loss": [
            _lines("train/loss_smoothed"),
            _lines("train/loss"),
            _lines("train/loss_smoothed", x="tokens"),
        ],
        "Bound": [_lines(_BOUND), _lines(_BOUND, x="tokens"), _lines("val/bits_per_byte")],
        "Loss by masking rate": [_family("val/loss_by_rate"), _family("train/loss_by_rate")],
        "Mixture": [
            _family("data/share"),
            _family("train/loss_by_source"),
            _lines("data/seq_len"),
            _lines("data/batch_size"),
        ],
        "Optimiser health": [
            _lines("train/grad_norm", log=True),
            _lines("train/lr"),
            _lines("train/skipped_steps"),
            *(
                _family(kind, log=True)
                for kind in ("grad_norm", "update_norm", "weight_norm", "activation_rms")
            ),
        ],
        "Speed": [
            _lines(f"perf/{figure}")
            for figure in ("tokens_per_s", "mfu", "data_wait_share", "peak_memory_bytes")
        ],
        "Text": [panels.WeavePanelSummaryTable(table_name=table) for table in ("samples", "reconstruction")],
        "Sweep comparison": _comparison(),
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[
            workspaces.Section(name=title, panels=its, is_open=True) for title, its in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )


def _lines(metric: str, x: str = "step", log: bool = False) -> panels.LinePlot:
    return panels.LinePlot(title=metric if x == "step" else f"{metric} by {x}", x=x, y=[metric], log_y=log)


def _family(prefix: str, log: bool = False) -> panels.LinePlot:
    """A line for each bucket, source or layer that a run has."""
    return panels.LinePlot(title=prefix, x="step", metric_regex=f"^{prefix}/.+", log_y=log)


def _comparison() -> list[object]:
    final = panels.SummaryMetric(_BOUND)
    axes = [*map(panels.Config, _KNOBS), final]
    return [
        panels.BarPlot(title=f"final {_BOUND}", metrics=[_BOUND]),
        panels.ScatterPlot(
            title="Learning-rate sensitivity", x=panels.Config("optimizer.lr"), y=final, log_x=True
        ),
        panels.ParallelCoordinatesPlot(
            columns=[panels.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes]
        ),
        panels.RunComparer(diff_only=True),
    ]
