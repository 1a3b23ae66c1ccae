"""Brings a config that an earlier release stored up to date. Every reader of a stored config calls this."""

from collections.abc import Mapping
from typing import Any

# Keys that release 0.1.0 lacked, with the values that do what it did: first by class, then those of a whole run.
_ADDED_TO_TRANSFORMERS = {
    "neighbour_init": False,
    "convolution_reach": None,
    "attention_every": 1,
    "output_bias": False,
}
_ADDED_TO_CLASSES: dict[str, dict[str, Any]] = {
    "mdlm.models.Transformer": _ADDED_TO_TRANSFORMERS,
    "mdlm.models.ImageTransformer": _ADDED_TO_TRANSFORMERS,
    "mdlm.models.LocalTransformer": {
        **_ADDED_TO_TRANSFORMERS,
        "convolution_reach": 2,
        "mlp": "swiglu",
        "norm": "rms",
        **dict.fromkeys(("kv_heads", "head_dim", "rope_scaling", "learned_positions"), None),
        **dict.fromkeys(("tied_head", "norm_gain", "qk_norm"), True),
        **dict.fromkeys(("norm_bias", "qkv_bias", "out_bias", "mlp_bias", "shift"), False),
    },
    **{f"mdlm.optim.{name}": {"spelling_lr_scale": 0.0} for name in ("AdamW", "MuonAdamW", "NorMuonAdamW")},
    "mdlm.parallel.hardware.Hardware": {"timeout": 600},
    "mdlm.data.Files": {
        "version": 1,
        "config": None,
        "split": None,
        "val_split": None,
        "max_gb": None,
        "allow_overlap": False,
        "columns": None,
        "named_sources": ["fineweb-edu", "finemath", "python-edu", "cosmopedia", "dclm"],
    },
}
_RENAMED_CLASSES = {
    "mdlm.models.LocalTransformer": "mdlm.models.Transformer",
    "mdlm.diffusion.annealing.Annealed": "mdlm.diffusion.Annealed",
    "mdlm.optim.torchdiff_schedule.TorchDiffSchedule": "mdlm.optim.TorchDiffSchedule",
}
_DENOISE = {"_target_": "mdlm.training.tasks.Denoise", "loss": {"_target_": "mdlm.loss.CrossEntropy"}}
_NO_ADAPTER = "mdlm.models.no_adapter"


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config in today's form. It may be a whole run's, or one group of it, such as `model`."""
    config = {key: migrate(value) if isinstance(value, Mapping) else value for key, value in stored.items()}
    target = str(config.get("_target_"))
    for key, value in _ADDED_TO_CLASSES.get(target, {}).items():
        config.setdefault(key, value)
    if target in _RENAMED_CLASSES:
        config["_target_"] = _RENAMED_CLASSES[target]
    if isinstance(config.get("trainer"), dict):
        config["trainer"].setdefault("tokens", None)
        config.setdefault("task", migrate(_DENOISE))
        config.setdefault("adapter", {"_target_": _NO_ADAPTER})
    return config


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Do the same for a checkpoint's settings, whose keys are dotted, as in `model.dim`."""
    settings: dict[str, Any] = {"data.version": 1, "data.max_gb": None, "adapter._target_": _NO_ADAPTER}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in stored.items():
        group, dot, name = key.partition(".")
        if dot:
            groups.setdefault(group, {})[name] = value
        else:
            settings[key] = value
    for group, values in migrate(groups).items():
        settings |= {f"{group}.{name}": value for name, value in values.items()}
    return settings


def migrate_choices(stored: Mapping[str, str]) -> dict[str, str]:
    """Do the same for the option of each group, which a sweep stores."""
    added = {} if "task" in stored else {"task": "denoise", "task/loss": "cross_entropy"}
    return {"adapter": "none", **stored, **added}
