"""Finds what a set of runs varies, and names its arms by as little of that as will do."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from mdlm.reports.runs import Run
from mdlm.sweeps.settings import LABELS, is_under, shapes_result

Settings = dict[str, str]


def varied(runs: Sequence[Run]) -> list[str]:
    """Keys and groups that together tell the arms apart.

    What was typed comes first. Anything else counts only if it parts runs that are alike so far, so
    `optimizer=adamw` stands for all the keys that it changes, while an edited YAML file still shows.
    """
    groups = dict.fromkeys(group for run in runs for group in run.options)
    leaves = sorted(dict.fromkeys(key for run in runs for key in run.values), key=lambda key: key.count("."))
    candidates = [key for key in (*groups, *leaves) if key != "seed" and not is_under(key, LABELS)]
    typed = {key for run in runs for key in run.typed}

    def kinds(keys: Iterable[str]) -> int:
        return len({tuple(run.setting(key) for key in keys) for run in runs})

    shaping = [key for key in candidates if shapes_result(key)]
    keys = [key for key in shaping if key in typed and len({run.setting(key) for run in runs} - {None}) > 1]
    for key in shaping:
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    for key in sorted(
        candidates, key=lambda key: key not in typed
    ):  # such as hardware, between runs of one seed
        if kinds([*keys, "seed", key]) > kinds([*keys, "seed"]):
            keys.append(key)
    return sorted(keys, key=candidates.index)


def settings_of(run: Run, keys: Iterable[str]) -> Settings:
    return {key: value for key in keys if (value := run.setting(key)) is not None}


def usual(arms: Sequence[Settings]) -> Settings:
    """The values that most arms share: the centre of a one-factor-at-a-time study. A full grid has none."""
    found = {}
    for key in dict.fromkeys(key for arm in arms for key in arm):
        (value, most), *others = Counter(arm[key] for arm in arms if key in arm).most_common(2)
        if others and most > others[0][1]:
            found[key] = value
    return found


def names(arms: Sequence[Settings]) -> list[str]:
    """Each arm by where it leaves the usual values. The arm that never does goes by its groups' options."""
    centre = usual(arms)
    short = [
        spelled({key: arm[key] for key in arm if arm[key] != centre.get(key)})
        or spelled({key: arm[key] for key in arm if "." not in key})
        or "base"
        for arm in arms
    ]
    return short if len(set(short)) == len(arms) else [spelled(arm) or "base" for arm in arms]


def spelled(settings: Settings) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def number(text: str | None) -> float | None:
    try:
        return value if math.isfinite(value := float(text or "")) else None
    except ValueError:
        return None


def order(text: str | None) -> tuple[float, str]:
    """Sorts numbers by size, before words."""
    return (math.inf if (value := number(text)) is None else value, text or "")


def without(settings: Settings, *keys: str) -> tuple[tuple[str, str], ...]:
    return tuple((key, value) for key, value in settings.items() if key not in keys)
