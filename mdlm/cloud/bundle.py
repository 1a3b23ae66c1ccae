"""What a job needs from this machine: a zip of the source, its requirements, and the files that keys name."""

import functools
import importlib.metadata
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import mdlm
from mdlm.checkpoint import folders
from mdlm.checkpoint.run_record import checkpoints_of
from mdlm.cloud.request import Request, yaml_under
from mdlm.cloud.runner import SOURCE, files_under
from mdlm.config.files import CONF
from mdlm.core.outputs import read_json
from mdlm.data import load_tokenizer
from mdlm.data.cache import MOVE_CACHE, cache_path, content_digest, digest, writing_to
from mdlm.data.formats import sidecars
from mdlm.data.listing import list_local
from mdlm.data.manifest import MANIFEST, TOKENIZER_FOLDER
from mdlm.data.remote import is_remote
from mdlm.data.selection import Selection
from mdlm.data.splits import describing_files
from mdlm.data.tokenizer import BYTES
from mdlm.errors import UserError
from mdlm.interop.locate import locate
from mdlm.interop.torchdiff_files import CONFIG, config_of, weights_at
from mdlm.sweeps import settings

CONFIG_DIR = "inputs/conf"
FILES = "mdlm.data.Files"
_MAX_FILES = 1000
_MAX_BYTES = 10**10
_CODE_KEYS = ("_target_", "task.reward")
_DATA_KEYS = ("data.path", "data.val_path")
_TEXT_KEYS = ("data.separator", "data.sources", "data.columns", "data.config", "trainer")
_NOT_INPUTS = (*settings.LABELS, *_TEXT_KEYS, "data.stage_dir", "tracker.aim.repo")
_MAIN = "from mdlm.cloud.runner import main\nraise SystemExit(main())\n"  # makes `python source.zip` run


class Bundle:
    """The job's working folder starts as a copy of these files."""

    def __init__(self, request: Request, extras: list[str], scratch: Path) -> None:
        """The config's classes must have been imported by now."""
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.requirements = _requirements(extras, request.job.packages)
        flat = settings.flat(request.config)
        values = {key: value for key, value in flat.items() if isinstance(value, str)}
        code = _users_code([values[key] for key in values if key.endswith(_CODE_KEYS)], self.requirements)
        self.files = {SOURCE: _write_source(self.scratch / SOURCE, code)}
        self.contents = ["this package", *dict.fromkeys(name.partition("/")[0] for name in code)]
        if request.config_dir:
            self._add(CONFIG_DIR, request.config_dir, yaml_under(request.config_dir))
            self.contents.append(str(request.config_dir))
        self.moved: dict[str, str] = {}  # the job's values for the keys that name local files
        for key, value in values.items():
            if moved := self._add_input(key, value, values.get("data._target_") == FILES):
                self.moved[key] = moved
                self.contents.append(f"{key}={value}")
        self.size = sum(file.stat().st_size for file in self.files.values())
        if len(self.files) > _MAX_FILES or self.size > _MAX_BYTES:
            raise UserError(
                f"The job needs {len(self.files):,} files of {self.size / 1e9:,.1f} GB from this machine "
                f"({', '.join(self.contents)}), and at most {_MAX_FILES:,} of {_MAX_BYTES / 1e9:g} GB go along. "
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

    def _add_input(self, key: str, value: str, reads_files: bool) -> str | None:
        """Add the local files that a key names, if any, and return its value in the job."""
        path = Path(os.path.abspath(os.path.expanduser(value)))  # noqa: PTH100, PTH111 (Path's raise on odd text)
        place = f"inputs/{key}"
        if key in _DATA_KEYS and reads_files:
            is_local = not is_remote(value) and not value.startswith("bundled:")
            return self._add_data(place, key, path) if is_local else None
        if not os.path.exists(path) or settings.is_under(key, _NOT_INPUTS):  # noqa: PTH110
            return None
        if key == "data.tokenizer" and value != BYTES:
            folder = self.scratch / "tokenizer"
            folder.mkdir()
            load_tokenizer(value).save(folder)
            return self._add(place, folder, files_under(folder))
        if key == "init_from":
            folder = locate(value, key)
            if "adapter" in read_json(folder / "config.json"):
                raise UserError(
                    f"init_from={value} holds an adapter without its base. Name its export instead."
                )
            return self._add(place, folder, filter(Path.is_file, folder.glob("[!.]*")))
        if key == "resume_from":
            return self._add_checkpoint(place, path)
        # A bare word, as in hardware.loss=cut, is no path even if a folder has that name.
        if (key in _DATA_KEYS or re.search(r"\w[./]|[./]\w", value)) and not key.endswith(_CODE_KEYS):
            name = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII)
            return self._add(f"{place}/{name}", path, files_under(path))
        return None

    def _add_checkpoint(self, place: str, path: Path) -> str:
        if weights := weights_at(path):  # TorchDiff's, whose file name may tell its step and its band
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


def _write_source(path: Path, users_code: dict[str, Path]) -> Path:
    """Zip the code that is running, with uncommitted edits. The same code gives the same bytes."""
    files = dict(users_code)
    for top, folder in (("mdlm", Path(mdlm.__file__).parent), ("mdlm/conf", CONF)):
        files |= {f"{top}/{file.relative_to(folder).as_posix()}": file for file in files_under(folder)}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for name, file in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return path


def _users_code(targets: list[str], requirements: list[str]) -> dict[str, Path]:
    """Return the .py files of the targets' modules, and of the modules beside those that have been imported."""
    roots = set()
    for name in {re.split(r"[.:]", target)[0] for target in targets} - {"mdlm", *sys.stdlib_module_names}:
        for place in _places(name):
            if place.parent.name in ("site-packages", "dist-packages"):
                _check_required(name, requirements)
            else:
                roots.add(place.parent)
    imported = sorted(name for name in sys.modules if "." not in name and name not in ("mdlm", "__main__"))
    places = [place for name in imported for place in _places(name) if place.parent in roots]
    return {
        file.relative_to(place.parent).as_posix(): file
        for place in places
        for file in files_under(place)
        if file.suffix == ".py"
    }


def _places(module: str) -> list[Path]:
    """Return the file of an imported module, or the folders of a package."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec and spec.has_location else []


def _requirements(extras: list[str], packages: list[str]) -> list[str]:
    """Return this package's requirements, with torch pinned to the installed version, and then the user's."""
    try:
        declared = importlib.metadata.requires("mdlm-train") or []
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            "A job takes its requirements from the installed package. Run pip install -e ."
        ) from None
    requirements = []
    for line in declared:
        requirement, *extra = re.split(r"(?:;| and) extra == ", line)
        if not extra or extra[0].strip("'\"") in extras:
            requirements.append(requirement)
    if "torch" not in map(_project, packages):
        requirements.append(f"torch=={importlib.metadata.version('torch').partition('+')[0]}")
    return requirements + packages


def _check_required(module: str, requirements: list[str]) -> None:
    """Refuse an installed package that the job would lack. On PyPI its name may be someone else's."""
    required = set(map(_project, requirements))
    if module not in required:
        project = importlib.metadata.packages_distributions().get(module, [module])[0]
        if _project(project) not in required:
            raise UserError(
                f"The config's classes need the package {project}, which the job would not install. "
                f'Add \'job.packages=["{project}==VERSION"]\', or "{project} @ URL" if it is not on PyPI.'
            )


def _project(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()
