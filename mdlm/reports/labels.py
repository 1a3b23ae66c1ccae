"""What a metric is called in a figure or a table, and its unit."""

_NAMES = {
    "val/nelbo": ("validation NELBO", "nats per token"),
    "val/nelbo_with_tail": ("validation NELBO with EOS padding", "nats per token"),
    "val/bits_per_byte": ("validation NELBO", "bits per byte"),
    "val/reward": ("validation reward", None),
    "val/preference_accuracy": ("preference accuracy", "share of validation pairs"),
    "val/agreement": ("agreement with the teacher", "share of validation tokens"),
    "train/loss": ("training loss", "nats per token"),
    "train/loss_smoothed": ("smoothed training loss", "nats per token"),
    "train/grad_norm": ("gradient norm", None),
    "perf/tokens_per_s": ("throughput", "tokens per second"),
    "perf/mfu": ("model FLOPs utilisation", "share of the peak"),
    "perf/peak_memory_bytes": ("peak memory", "bytes"),
}


def unit_of(metric: str) -> str | None:
    return _NAMES.get(metric, (metric, None))[1]


def metric_label(metric: str) -> str:
    name, unit = _NAMES.get(metric, (metric, None))
    return f"{name} ({unit})" if unit else name
