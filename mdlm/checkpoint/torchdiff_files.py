"""What TorchDiff leaves on disk, and what its file names say. Nothing here waits for torch."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mdlm.data import Tokenizer, load_tokenizer
from mdlm.errors import UserError

log = logging.getLogger(__name__)

CONFIG, MAX_CONFIG_BYTES = "config.json", 2**20
SMOLLM2, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M", 49_152
CONTINUED = "mdlm"  # the subfolder for a run whose checkpoint_dir already holds TorchDiff's files


def unwrapped(name: str) -> str:
    """A tensor's name without what torch.compile and DDP put before it."""
    return re.sub(r"^(_orig_mod\.|module\.)+", "", name)


def step_in(name: str) -> int:
    return int(match[1]) if (match := re.search(r"step[_-]?(\d+)", name)) else 0


def band_in(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"block[_-](\d+)", name)) else None


def usual_tokenizer() -> Tokenizer | None:
    """TorchDiff trains without one, so a machine that cannot reach the Hub must too."""
    try:
        return load_tokenizer(SMOLLM2)
    except UserError:
        log.warning(
            f"The tokenizer {SMOLLM2} cannot be fetched, so the model goes without: name it to sample."
        )
        return None


def is_its_folder(folder: Path) -> bool:
    with suppress(OSError), (folder / CONFIG).open("rb") as file:
        head = file.read(MAX_CONFIG_BYTES).replace(b"\0", b"")  # whichever of the UTFs it is in
        return b'"diff_blocks_num"' in head and b'"mdlm-model"' not in head
    return False


def weights_at(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix == ".safetensors" and _is_theirs(path) else None
    if not is_its_folder(path):
        return None
    if (path / CONTINUED).is_dir():
        raise UserError(
            f"{path} holds TorchDiff's checkpoints and a later run. Name one of its files, or {path / CONTINUED}."
        )
    files = [*path.glob("*.safetensors"), *path.glob("checkpoints/*.safetensors")]
    files = [file for file in files if not file.name.startswith((".", "adapters")) and _is_theirs(file)]
    if not files:
        raise UserError(
            f"{path} has TorchDiff's config.json and none of its weights. Name a weights file. From the Hub, fetch "
            "one first: hf download REPO config.json checkpoints/step_N.safetensors --local-dir FOLDER"
        )
    if len({(band_in(file.name), bool(step_in(file.name))) for file in files}) > 1:
        raise UserError(
            f"{path} holds several models of TorchDiff's, such as {min(files).name}. Name one file."
        )
    return max(files, key=lambda file: (step_in(file.name), file.name))


def _is_theirs(file: Path) -> bool:
    try:
        with safe_open(file, "numpy") as opened:
            return any(unwrapped(name).startswith(("token_emb.", "t_w1.")) for name in opened.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{file} cannot be read: {error}. Restore it, or name an earlier checkpoint."
        ) from None


def config_of(file: Path) -> Path | None:
    """Beside the weights or, in the layout of a Hub repo, above their folder."""
    folder = file.absolute().parent
    if (folder / CONFIG).is_file():
        return folder / CONFIG
    return folder.parent / CONFIG if folder.name == "checkpoints" and is_its_folder(folder.parent) else None
