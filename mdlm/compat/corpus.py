"""TorchDiff's search for a corpus, and its curriculum."""

import glob
import logging
import os
import re
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mdlm.compat.cli import Keys
from mdlm.data.corpus import SFT, VALIDATION
from mdlm.data.documents import Reader
from mdlm.data.listing import list_local
from mdlm.data.selection import Selection
from mdlm.data.splits import is_validation
from mdlm.errors import UserError

log = logging.getLogger(__name__)

USUAL_FOLDERS = ["/dataset", "/data", "./data", "~/.cache/torchdiff/datasets/vovaRL_slm388-corpus"]
_ADDRESS = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)datasets/"
    r"([\w.-]+/[\w.-]+)(?:(?:@|/tree/)([^/]+))?/?"
)
_SHARDS = "**/*.bin"
_SFT_FROM, _SFT_UNTIL = 25_000, 65_000  # the steps over which SFT's mixture weight rises
_SFT_WEIGHT = 0.08
_WHOLE_DATASET = {"data.max_gb": 10**6}  # however few the steps, since people raise --max_steps as they go
_ALL_FOR_TRAINING = {"data.sources": {"general": "'*'"}}


@dataclass(frozen=True)
class Corpus:
    keys: Keys
    only_sft: bool
    environment: dict[str, str] = field(default_factory=dict)


def find(flags: Namespace) -> Corpus:
    """Search TorchDiff's places. Copies and downloads go into hidden subfolders, so half of one is never found."""
    ssd = Path(flags.local_ssd_dir).expanduser()
    address = _ADDRESS.fullmatch(flags.data_dir or "")
    named = None if address else flags.data_dir
    dataset = "@".join(filter(None, address.groups())) if address else flags.dataset
    if named and "://" in named:  # not repeated, since an address may hold a password
        raise UserError(
            "--data_dir is an address, but not a Hub dataset's. Write hf://datasets/OWNER/NAME, and choose among "
            "its files with --download_pattern."
        )
    if named and not _same(named, ssd) and not _has_shards(named):
        cause = "holds no *.bin shard" if Path(named).expanduser().exists() else "does not exist"
        raise UserError(
            f"--data_dir {named} {cause}. Name the folder of the shards, or, to download {dataset} there, "
            "give the same folder as --local_ssd_dir."
        )
    elsewhere = [os.environ.get("DATA_DIR"), os.environ.get("TORCHDIFF_DATA_DIR"), *USUAL_FOLDERS]
    places = [str(ssd)] if flags.download_to_ssd else [named, str(ssd), *elsewhere]
    if not (found := next((place for place in places if place and _has_shards(place)), None)):
        return _on_hub(dataset, flags.download_pattern or "*.bin", ssd)
    if flags.download_pattern or address:
        log.warning(f"Nothing is downloaded, since {found} holds shards. To insist, add --download_to_ssd.")
    stage = flags.clone_to_ssd and not _same(found, ssd)
    return _local(Path(found).expanduser(), {"data.stage_dir": ssd / ".staged"} if stage else {})


def phases(context_ext_step: int, only_sft: bool) -> list[Keys]:
    """Return the curriculum's phases. The switch to long sequences may cut the ramp of SFT's weight in two."""
    switch: Keys = {"after": context_ext_step, "seq_len": 4096, "batch_size": "x1/2"}
    if only_sft:
        return [switch]

    def ramp(after: int, until: int) -> list[Keys]:
        weight = round(_SFT_WEIGHT * (until - _SFT_FROM) / (_SFT_UNTIL - _SFT_FROM), 12)
        return [{"after": after, "ramp_until": until, "weights": {"sft": weight}}] if after < until else []

    cut = min(max(context_ext_step, _SFT_FROM), _SFT_UNTIL)
    return [*ramp(_SFT_FROM, cut), switch, *ramp(cut, _SFT_UNTIL)]


def _local(folder: Path, keys: Keys) -> Corpus:
    pattern = str(folder / _SHARDS)
    total = len(list_local(pattern, "--data_dir").names)
    counts = Counter(file.source for file in Selection().find(pattern, "--data_dir", Reader(), []))
    if counts.keys() <= {VALIDATION}:
        log.warning("Every shard is named as held out, so all are trained on, less a validation split.")
        keys = keys | _ALL_FOR_TRAINING
        counts = Counter(general=total)
    pretraining = counts.total() - counts[SFT] - counts[VALIDATION]
    log.info(
        f"[Dataset Discovery]\nDirectory: {folder}\nTotal shards found: {total}\n"
        f"|-- Pretraining shards: {pretraining}\n|-- SFT shards: {counts[SFT]}\n"
        f"\\-- Validation shards: {counts[VALIDATION]} (held out)"
    )
    return Corpus({"data.path": pattern, **keys}, only_sft=not pretraining)


def _on_hub(dataset: str, pattern: str, ssd: Path) -> Corpus:
    log.info(f"[Dataset Discovery]\nNo shards are here, so {dataset} is downloaded into {ssd}.")
    keys = {"data.path": f"hf://datasets/{dataset}/{pattern}", **_WHOLE_DATASET}
    environment = {"HF_HUB_CACHE": str(ssd / ".hub")}
    if is_validation(pattern):
        return Corpus(keys | _ALL_FOR_TRAINING, False, environment)
    words = set(re.findall("[a-z]+", pattern.lower()))
    return Corpus(keys, bool(words & {"smoltalk", "sft", "instruct"}), environment)


def _has_shards(place: str) -> bool:
    folder = Path(place).expanduser()
    shards = (folder / name for name in glob.iglob(_SHARDS, root_dir=folder, recursive=True))  # noqa: PTH207
    return any(shard.is_file() and shard.stat().st_size for shard in shards)


def _same(place: str, other: Path) -> bool:
    return Path(place).expanduser().resolve() == other.resolve()
