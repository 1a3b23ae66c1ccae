"""What TorchDiff leaves on disk, and what its file names say. It does not import torch."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mdlm.core.outputs import read_json
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.errors import UserError

log = logging.getLogger(__name__)

CONFIG = "config.json"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"  # its tokenizer
VOCAB_SIZE = 49_152
CONTINUED = "mdlm"  # the subfolder for a run whose checkpoint_dir already holds TorchDiff's files
MERGED = "mdlm-merged-1"  # the metadata key, with its version, under which a merge keeps its settings
# TorchDiff's flags for sizes, which are also keys of its config.json, and their keys in `model=torchdiff`
SIZES = {
    "d": "dim",
    "num_heads": "heads",
    "head_dim": "head_dim",
    "mlp_hidden_dim": "ff_dim",
    "diff_blocks_num": "bands",
    "layers_per_block": "layers",
}


def unwrapped(name: str) -> str:
    """Return a tensor's name without what torch.compile and DDP put before it."""
    return re.sub(r"^(_orig_mod\.|module\.)+", "", name)


def step_in(name: str) -> int:
    return int(match[1]) if (match := re.search(r"step[_-]?(\d+)", name)) else 0


def band_in(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"block[_-](\d+)", name)) else None


def usual_tokenizer() -> Tokenizer | None:
    """Return SmolLM2's tokenizer, or None without the Hub, since TorchDiff can train without a tokenizer."""
    try:
        return load_tokenizer(SMOLLM2)
    except UserError:
        log.warning(
            f"The tokenizer {SMOLLM2} cannot be fetched, so the model goes without: name it to sample."
        )
        return None


def is_its_folder(folder: Path) -> bool:
    with suppress(UserError):
        return "diff_blocks_num" in read_json(folder / CONFIG)
    return False


def weights_at(path: Path) -> Path | None:
    """Return `path` if it is a weights file of TorchDiff's, or the latest one if it is a folder of them."""
    if path.is_file():
        return path if path.suffix == ".safetensors" and _is_theirs(path) else None
    if not is_its_folder(path):
        return None
    if (path / CONTINUED).is_dir():
        raise UserError(
            f"{path} holds TorchDiff's checkpoints and a later run. Name one of its files, or {path / CONTINUED}."
        )
    files = [*path.glob("[!.]*.safetensors"), *path.glob("checkpoints/[!.]*.safetensors")]
    names = [file.relative_to(path).as_posix() for file in files if _is_theirs(file)]
    return path / latest(names, path, "Name one file.")


def latest(names: Iterable[str], place: Path | str, fix: str) -> str:
    """Return the weights of the last step among the files of a folder or a repo."""
    weights = [name for name in names if re.fullmatch(r"(checkpoints/)?(?!adapters)[^/]+\.safetensors", name)]
    if not weights:
        raise UserError(f"{place} has TorchDiff's config.json and none of its weights. {fix}")
    models = {(band_in(name), bool(step_in(name))): name for name in sorted(weights, key=step_in)}
    if len(models) > 1:
        raise UserError(f"{place} holds several models: {', '.join(sorted(models.values()))}. {fix}")
    return max(weights, key=lambda name: (step_in(name), name))


def _is_theirs(file: Path) -> bool:
    try:
        with safe_open(file, "numpy") as opened:
            return any(unwrapped(name).startswith(("token_emb.", "t_w1.")) for name in opened.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{file} cannot be read: {error}. Restore it, or name an earlier checkpoint."
        ) from None


def config_of(file: Path) -> Path | None:
    """Return the config.json beside the weights or, as in a Hub repo, above their folder."""
    folder = file.absolute().parent
    if (folder / CONFIG).is_file():
        return folder / CONFIG
    return folder.parent / CONFIG if folder.name == "checkpoints" and is_its_folder(folder.parent) else None
