"""TorchDiff's search for a corpus, and its curriculum."""

import glob
import logging
import os
import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

from mdlm.compat.command import Keys, rounded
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
_SFT_FROM, _SFT_UNTIL, _SFT_SHARE = 25_000, 65_000, 0.08
_WHOLE_DATASET = {"data.max_gb": 10**6}  # however few the steps, since people raise --max_steps as they go
_ALL_FOR_TRAINING = {"data.sources": {"general": "'*'"}}


@dataclass(frozen=True)
class Corpus:
    keys: Keys
    only_sft: bool
    environment: dict[str, str] = field(default_factory=dict)


def find(flags: Namespace) -> Corpus:
    """Copies and downloads go into hidden subfolders, so a later search never takes half of one for a corpus."""
    named, dataset, ssd = flags.data_dir, flags.dataset, Path(flags.local_ssd_dir).expanduser()
    if named and (address := _ADDRESS.fullmatch(named)):
        named, dataset = None, "@".join(filter(None, address.groups()))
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
    if flags.download_pattern or (flags.data_dir and not named):
        log.warning(f"Nothing is downloaded, since {found} holds shards. To insist, add --download_to_ssd.")
    stage = flags.clone_to_ssd and not _same(found, ssd)
    return _local(Path(found).expanduser(), {"data.stage_dir": ssd / ".staged"} if stage else {})


def phases(context_ext_step: int, only_sft: bool) -> list[Keys]:
    """At fixed steps. The switch to long rows may fall inside the ramp of the SFT share, and then cuts it."""
    switch: Keys = {"after": context_ext_step, "seq_len": 4096, "batch_size": "x1/2"}
    if only_sft:
        return [switch]

    def ramp(after: int, until: int) -> list[Keys]:
        share = rounded(_SFT_SHARE * (until - _SFT_FROM) / (_SFT_UNTIL - _SFT_FROM))
        return [{"after": after, "ramp_until": until, "weights": {"sft": share}}] if after < until else []

    cut = min(max(context_ext_step, _SFT_FROM), _SFT_UNTIL)
    return [*ramp(_SFT_FROM, cut), switch, *ramp(cut, _SFT_UNTIL)]


def _local(folder: Path, keys: Keys) -> Corpus:
    listing = list_local(str(folder / _SHARDS), "--data_dir")
    sources = [file.source for file in Selection().find(str(folder / _SHARDS), "--data_dir", Reader(), [])]
    if set(sources) <= {VALIDATION}:
        log.warning(
            "Every shard is named as held out, so all are trained on and a split is held out instead."
        )
        keys, sources = keys | _ALL_FOR_TRAINING, [""] * len(listing.names)
    sft, validation = sources.count(SFT), sources.count(VALIDATION)
    pretraining = len(sources) - sft - validation
    log.info(
        f"[Dataset Discovery]\nDirectory: {folder}\nTotal shards found: {len(listing.names)}\n"
        f"|-- Pretraining shards: {pretraining}\n|-- SFT shards: {sft}\n"
        f"\\-- Validation shards: {validation} (held out)"
    )
    return Corpus({"data.path": folder / _SHARDS, **keys}, only_sft=not pretraining)


def _on_hub(dataset: str, pattern: str, ssd: Path) -> Corpus:
    log.info(f"[Dataset Discovery]\nNo shards are here, so {dataset} is downloaded into {ssd}.")
    held_out, words = is_validation(pattern), set(re.findall("[a-z]+", pattern.lower()))
    return Corpus(
        {
            "data.path": f"hf://datasets/{dataset}/{pattern}",
            **_WHOLE_DATASET,
            **(_ALL_FOR_TRAINING if held_out else {}),
        },
        only_sft=not held_out and bool(words & {"smoltalk", "sft", "instruct"}),
        environment={"HF_HUB_CACHE": str(ssd / ".hub")},
    )


def _has_shards(place: str) -> bool:
    folder = Path(place).expanduser()
    shards = (folder / name for name in glob.iglob(_SHARDS, root_dir=folder, recursive=True))  # noqa: PTH207
    return any(shard.is_file() and shard.stat().st_size for shard in shards)


def _same(place: str, other: Path) -> bool:
    return Path(place).expanduser().resolve() == other.resolve()
