"""Which checkpoint a run continues from, and whether it may."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import set_aside
from mdlm.checkpoint.folders import STEPS
from mdlm.core.outputs import NewerFormat
from mdlm.errors import UserError
from mdlm.parallel.world import DistContext

log = logging.getLogger(__name__)


def newest_whole(candidates: list[Path], world: DistContext) -> Path | None:
    """The first of `candidates` in which every file is as it was written. The ranks share the reading."""
    for folder in candidates:
        try:
            manifest = folders.Manifest.read(folder)
            damage = manifest.damage(folder, list(manifest.files)[world.rank :: world.size])
        except NewerFormat:
            raise
        except UserError:
            damage = f"{folders.MANIFEST} cannot be read"
        if not (damage := next(filter(None, world.gather(damage)), None)):
            return folder
        if folder == candidates[-1]:
            raise UserError(
                f"{folder} is damaged ({damage}), and there is no whole checkpoint to fall back on. "
                "Restore it from a copy, or start again in another run_dir."
            )
        log.warning(f"Passing over {folder}, which is damaged: {damage}.")
    return None


def set_aside_after(own: list[Path], step: int) -> None:
    """Newer checkpoints than the one resumed are damaged ones. Keep their files, out of the way."""
    for folder in own:
        if folders.step_of(folder) > step:
            set_aside(folder, "damaged")


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """The settings that differ. A longer run is no change, and nor is a key that only one side has."""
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
    def is_allowed(key: str) -> bool:
        return (
            allowed
            if isinstance(allowed, bool)
            else any(f"{key}.".startswith(f"{name}.") for name in allowed)
        )

    if refused := [key for key in changed if not is_allowed(key)]:
        names = ",".join(dict.fromkeys(key.removesuffix("._target_") for key in refused))
        raise UserError(
            f"{folder} was trained with other settings:"
            + "".join(f"\n  {key}: {changed[key]}" for key in refused)
            + f"\nPut them back, name a new {places}, "
            + f"or continue with the changes: 'allow_changes=[{names}]'."
        )
