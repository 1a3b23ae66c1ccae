"""From the paths that TorchDiff's users type to run folders and stored models."""

import logging
import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mdlm.checkpoint import folders
from mdlm.checkpoint.torchdiff_files import CONFIG, CONTINUED, band_in, is_its_folder, step_in, weights_at
from mdlm.compat.command import Keys
from mdlm.compat.flags import SIZES
from mdlm.data.hub import explained
from mdlm.errors import UserError

if TYPE_CHECKING:
    from mdlm.checkpoint.model import ModelConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # as a command takes it
    folder: Path  # of the model in mdlm's format
    config: "ModelConfig"
    from_repo: bool

    @property
    def canvas_size(self) -> int:
        return self.config.factorization.get("block_size", 0)

    def check_sizes(self, flags: Namespace) -> None:
        for flag, key in SIZES.items():
            if (given := getattr(flags, flag, None)) not in (None, self.config.model[key]):
                raise UserError(
                    f"--{flag} is {given}, and {self.path} has {self.config.model[key]}. Leave the flag out."
                )


def run_folder(checkpoint_dir: str | Path, band: int | None) -> Path:
    """A run never writes among TorchDiff's own files, and each band's run has a folder to itself."""
    folder = Path(checkpoint_dir).expanduser()
    if band is not None:
        return folder / f"block_{band}"
    taken = is_its_folder(folder) and not folders.last_saved_in(folder)
    return folder / CONTINUED if taken else folder


def run_repo(repo_id: str, band: int | None, start: Checkpoint | None) -> str:
    """Likewise on the Hub, where a repo holds one run."""
    suffix = f"-block-{band}" if band is not None else f"-{CONTINUED}" if start and start.from_repo else ""
    if suffix:
        log.info(f"A repo holds one run, so this one uploads to {repo_id}{suffix}.")
    return repo_id + suffix


def find(name: str, repo_id: str | None = None) -> Checkpoint:
    """`DIR/model_step_N.safetensors` also names what torchdiff-train saved for step N under DIR."""
    from mdlm.checkpoint.locate import locate
    from mdlm.checkpoint.model import ModelConfig
    from mdlm.checkpoint.torchdiff import NETWORK

    path, from_repo = Path(name).expanduser(), False
    if not path.exists():
        found = _saved_here(path)
        if found is None and repo_id:
            found, from_repo = _on_hub(name, repo_id), True
        if found is None:
            hint = f" Nor is it in {repo_id}; what mdlm saved there needs no --checkpoint." if repo_id else ""
            raise UserError(
                f"The checkpoint {name} does not exist.{hint} Name a weights file or a run folder."
            )
        path = found
    folder = locate(path, verify=False)
    config = ModelConfig.read(folder)
    if config.model.get("_target_") != NETWORK:
        raise UserError(f"{name} holds another network than TorchDiff's. Use it with the mdlm command.")
    return Checkpoint(path, folder, config, from_repo)


def continuation(run_dir: Path, start: Checkpoint | None, first_step: int | None) -> Keys:
    """The keys that start a run there. Naming a checkpoint is how TorchDiff goes on with other flags."""
    root = folders.root_for(run_dir, None)
    saved = folders.finished(root)
    next_step = start.config.step + 1 if start else 1
    moved = first_step not in (None, next_step)
    is_own = start is not None and start.folder.resolve().parent in (run_dir.resolve(), root.resolve())
    if saved and (moved or (start and not is_own)):
        log.warning(
            f"{run_dir} continues from its own {saved[0].name}. To start anew, change --checkpoint_dir."
        )
    if start is None:
        return {"start_step": first_step} if moved else {}
    if saved and is_own:
        if start.config.step < folders.step_of(saved[0]):
            raise UserError(
                f"{run_dir} has gone on past step {start.config.step}, and a run continues from its newest "
                "checkpoint. Leave --checkpoint out, or name another --checkpoint_dir."
            )
        return {"allow_changes": True}
    if not moved and weights_at(start.path):
        return {"resume_from": start.path}
    has_state = (start.path / folders.MANIFEST).exists() or folders.finished(
        folders.root_for(start.path, None)
    )
    if not moved and has_state:
        return {"resume_from": start.path, "allow_changes": not saved}
    return {"init_from": start.path, "start_step": first_step or next_step}


def _saved_here(path: Path) -> Path | None:
    if not re.fullmatch(r"model_(block_\d+_)?step_\d+\.safetensors", path.name):
        return None
    root = folders.root_for(run_folder(path.parent, band_in(path.name)), None)
    folder = folders.named(root, step_in(path.name))
    return folder if folder.is_dir() else None


def _on_hub(name: str, repo_id: str) -> Path | None:
    from huggingface_hub import HfApi, hf_hub_download

    with explained(f"--repo_id {repo_id}, where {name} was sought,", "Check both names."):
        held, base = HfApi().list_repo_files(repo_id), Path(name).name
        places = (Path(name).as_posix(), f"checkpoints/{name}", base, f"checkpoints/{base}")
        if not (file := next((place for place in places if place in held), None)):
            return None
        if CONFIG in held:
            hf_hub_download(repo_id, CONFIG)  # lands in the same snapshot as the weights
        return Path(hf_hub_download(repo_id, file))
