"""All that a job needs from this machine: the package, the user's code and configs, and the files that keys name."""

import functools
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.checkpoint.run_record import checkpoints_of
from mdlm.cloud.modules import own_code
from mdlm.cloud.order import Order, yaml_under
from mdlm.cloud.wheel import files_under
from mdlm.data import load_tokenizer
from mdlm.data.cache import MOVE_CACHE, cache_path, content_digest, digest, writing_to
from mdlm.data.formats import sidecars
from mdlm.data.listing import list_local
from mdlm.data.manifest import MANIFEST, TOKENIZER_FOLDER
from mdlm.data.remote import is_remote, on_hub
from mdlm.data.selection import Selection
from mdlm.data.splits import describing_files
from mdlm.data.tokenizer import BYTES
from mdlm.errors import UserError
from mdlm.interop.locate import locate
from mdlm.interop.torchdiff_files import CONFIG, config_of, weights_at
from mdlm.sweeps import settings

CONFIG_DIR = "inputs/conf"
FILES = "mdlm.data.Files"
MOST_FILES, MOST_BYTES = 1000, 10**10
_DATA = ("data.path", "data.val_path")
_NOT_INPUTS = (
    *settings.LABELS,
    "data.stage_dir",
    "data.separator",
    "data.sources",
    "data.columns",
    "data.config",
    "trainer",
    "tracker.aim.repo",
)


def on_the_hub(config: Mapping[str, Any]) -> dict[str, str]:
    """The keys of `data` that name a dataset there, which stays out of the bundle."""
    places = {key: str(config["data"].get(key)) for key in ("path", "val_path")}
    return {key: place for key, place in places.items() if on_hub(place)}


class Bundle:
    """The job's working folder starts as a copy of it."""

    def __init__(self, order: Order, wheel: Path, extras: list[str]) -> None:
        self.scratch = wheel.parent
        self.files = {wheel.name: wheel}
        self.values: dict[str, str] = {}  # of the keys whose files have moved
        values = {key: value for key, value in settings.flat(order.config).items() if isinstance(value, str)}
        targets = [value for key, value in values.items() if key.endswith("_target_")]
        code = own_code(targets, order.job.packages, extras)
        self.files |= code
        self.contents = ["this package", *dict.fromkeys(name.partition("/")[0] for name in code)]
        if order.config_dir:
            self._add(CONFIG_DIR, order.config_dir, yaml_under(order.config_dir))
            self.contents.append(str(order.config_dir))
        for key, value in values.items():
            if moved := self._carry(key, value, values.get("data._target_") == FILES):
                self.values[key] = moved
                self.contents.append(f"{key}={value}")
        self.size = sum(file.stat().st_size for file in self.files.values())
        if len(self.files) > MOST_FILES or self.size > MOST_BYTES:
            raise UserError(
                f"The job needs {len(self.files):,} files of {self.size / 1e9:,.1f} GB from this machine "
                f"({', '.join(self.contents)}), and at most {MOST_FILES:,} of {MOST_BYTES / 1e9:g} GB go along. "
                "Put the data on the Hub with `hf upload --repo-type dataset`, and name it as hf://datasets/OWNER/NAME."
            )

    @functools.cached_property
    def name(self) -> str:
        return digest({name: content_digest(file) for name, file in sorted(self.files.items())})

    def as_folder(self) -> Path:
        folder = cache_path("bundles", self.name)
        with writing_to(folder.parent, MOVE_CACHE):
            for name, file in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / name)
        return folder

    def _carry(self, key: str, value: str, reads_files: bool) -> str | None:
        """The key's value in the job, if it names something here."""
        path, place = Path(os.path.abspath(os.path.expanduser(value))), f"inputs/{key}"  # noqa: PTH100, PTH111
        if key in _DATA and reads_files:
            return (
                None if is_remote(value) or value.startswith("bundled:") else self._add_data(place, key, path)
            )
        if not os.path.exists(path) or settings.is_under(key, _NOT_INPUTS):  # noqa: PTH110 (Path's raises)
            return None
        if key == "data.tokenizer" and value != BYTES:
            load_tokenizer(value).save(folder := Path(tempfile.mkdtemp(dir=self.scratch)))
            return self._add(place, folder, files_under(folder))
        if key == "init_from":
            folder = locate(value, key)
            return self._add(place, folder, filter(Path.is_file, folder.glob("[!.]*")))
        if key == "resume_from":
            return self._add_checkpoint(place, path)
        # A key of the user's own class. A bare word, as in loss=cut, is no path even if a folder has that name.
        if (key in _DATA or re.search(r"\w[./]|[./]\w", value)) and not key.endswith("_target_"):
            plain = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII)
            return self._add(f"{place}/{plain}", path, files_under(path))
        return None

    def _add_checkpoint(self, place: str, path: Path) -> str:
        if weights := weights_at(path):  # TorchDiff's, whose name may tell its step and its band
            if config := config_of(weights):
                self.files[f"{place}/{CONFIG}"] = config
            return self._add(f"{place}/{weights.name}", weights, [weights])
        found = [path] if (path / folders.MANIFEST).exists() else checkpoints_of(path)
        if not found:
            raise UserError(f"resume_from={path} holds no checkpoint. For weights alone, use init_from.")
        return self._add(place, found[0], files_under(found[0]))

    def _add_data(self, place: str, key: str, path: Path) -> str:
        listing = list_local(str(path), key)
        names = listing.names if listing.alone else Selection().data_names(listing, defaultdict(list))
        files = {listing.root / name for name in [*names, *describing_files(listing)]}
        for file in list(files):
            files.update(filter(Path.is_file, sidecars(file)))
            if file.suffix == ".ds" and (manifest := file.parent.parent / MANIFEST).is_file():
                files.update([manifest, *files_under(manifest.parent / TOKENIZER_FOLDER)])
        top = Path(os.path.commonpath([listing.root, *files]))
        return str(self._add(place, top, sorted(files)) / path.relative_to(top))

    def _add(self, place: str, top: Path, files: Iterable[Path]) -> str:
        self.files |= {(place / file.relative_to(top)).as_posix(): file for file in files}
        return place
