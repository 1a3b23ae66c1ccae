"""Which checkpoint a run continues from, and whether its settings allow that."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdlm.checkpoint.checksums import find_damage, set_aside
from mdlm.checkpoint.folders import MANIFEST, STEPS, Manifest, step_of
from mdlm.errors import UserError
from mdlm.parallel.world import DistContext

log = logging.getLogger(__name__)


def newest_whole(candidates: list[Path], world: DistContext) -> Path | None:
    """Return the first of `candidates` that passes its checksums. The ranks share the reading."""
    for folder in candidates:
        if manifest := Manifest.try_read(folder):
            damage = find_damage(folder, dict(list(manifest.files.items())[world.rank :: world.size]))
        else:
            damage = f"{MANIFEST} cannot be read"
        damage = next(filter(None, world.gather(damage)), None)
        if not damage:
            return folder
        if folder == candidates[-1]:
            raise UserError(
                f"{folder} is damaged ({damage}), and there is no whole checkpoint to fall back on. "
                "Restore it from a copy, or start again in another run_dir."
            )
        log.warning(f"Passing over {folder}, which is damaged: {damage}.")
    return None


def set_aside_after(own: list[Path], step: int) -> None:
    """Rename the checkpoints after the resumed step. They were passed over, so they are damaged."""
    for folder in own:
        if step_of(folder) > step:
            set_aside(folder, "damaged")


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Describe the settings that differ. A longer run is no change, and nor is a key that only one side has."""
    changed = {
        key: f"{before[key]} -> {now[key]}" for key in now if key in before and before[key] != now[key]
    }
    if now[STEPS] > before[STEPS]:
        del changed[STEPS]
    if "data" in changed:
        changed["data"] = "its files hold other tokens than before, or its sources have other weights"
    return changed


def refuse_changes(
    changed: Mapping[str, str],
    allowed: bool | list[str],
    folder: Path | str,
    places: str = "run_dir (and save.dir)",
) -> None:
    """Refuse the changes that `allow_changes`, a flag or a list of keys and groups, does not cover."""
    if allowed is True:
        return
    prefixes = tuple(f"{name}." for name in allowed or [])
    if refused := [key for key in changed if not f"{key}.".startswith(prefixes)]:
        listed = "".join(f"\n  {key}: {changed[key]}" for key in refused)
        if any("_target_" in f"{key} {changed[key]}" for key in refused):
            listed += "\nA checkpoint never chooses your own classes, so the command must name them again."
        names = ",".join(dict.fromkeys(key.removesuffix("._target_") for key in refused))
        raise UserError(
            f"{folder} was trained with other settings:{listed}\nPut them back, name a new {places}, "
            f"or continue with the changes: 'allow_changes=[{names}]'."
        )
