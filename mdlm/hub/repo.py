"""The Hub repo that holds one run. A checkpoint counts only once its manifest, which comes last, is there."""

import logging
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import checksum, find_damage
from mdlm.config.settings import HubSettings
from mdlm.core.hub_client import HubError, Unreachable, retried, token
from mdlm.core.outputs import read_versioned, write_versioned, write_whole
from mdlm.errors import UserError
from mdlm.interop.card import CARD, RECORD, History
from mdlm.interop.remote import checkpoint_steps, place_of

log = logging.getLogger(__name__)

FREE_QUOTA = 100 * 10**9  # bytes of private storage in a free account
_RUN_FILES = ("run.json", "config.yaml", "metrics.jsonl")  # kept under run/
_INDEX = "run/index.json"
_FORMAT = ("mdlm-hub", 1)
_MODEL_SUFFIXES = ("config.json", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Index:
    """Whose repo it is, and what it holds."""

    run_id: str | None = None
    checkpoints: dict[int, float | None] = field(default_factory=dict)  # val/nelbo by step
    model_step: int | None = None  # of the model at the root
    validations: dict[int, str | None] = field(default_factory=dict)  # what each val/nelbo was measured on

    @property
    def scores(self) -> dict[int, folders.Score]:
        return {
            step: folders.Score(self.checkpoints[step], self.validations.get(step))
            for step in self.checkpoints
        }

    def with_scores(self, scores: Mapping[int, folders.Score]) -> "Index":
        nelbos = {step: score.nelbo for step, score in scores.items()}
        validations = {step: score.validation for step, score in scores.items()}
        return replace(self, checkpoints=nelbos, validations=validations)


@dataclass(frozen=True)
class Contents:
    commit: str
    files: list[str]
    index: Index
    is_vacant: bool = False  # a run began its first upload here, and never finished it


def is_checkpoint_file(name: str) -> bool:
    found = re.fullmatch(r"checkpoints/step_\d+/(.+)", name)
    return bool(found and folders.OUR_FILE.fullmatch(found[1]))


class Repo:
    def __init__(self, settings: HubSettings) -> None:
        assert settings.repo_id
        self.id = settings.repo_id
        self.settings = settings
        self.api = huggingface_hub.HfApi(token=True)
        self.damaged: set[int] = set()  # steps that count as absent until they are uploaded again

    def check_access(self, create: bool = True) -> None:
        """Refuse a repo that cannot be written. A Hub that is down is not refused here, but by `open`."""
        token()
        with suppress(Unreachable):
            if create or self.exists():
                retried(f"Writing to hub.repo_id={self.id}", lambda: self._claim(create), tries=1)

    def exists(self) -> bool:
        return retried(f"Reading hub.repo_id={self.id}", lambda: self.api.repo_exists(self.id), tries=1)

    def open(self) -> Contents:
        """Create the repo if need be, make sure that it can be written, and return its contents."""
        retried(f"Writing to hub.repo_id={self.id}", lambda: self._claim(create=True))
        return retried(f"Reading hub.repo_id={self.id}", self.contents)

    def contents(self) -> Contents:
        commit = self._head()
        files = self.api.list_repo_files(self.id, revision=commit)
        if _INDEX not in files:
            return Contents(commit, files, Index())
        with self._downloaded(commit, _INDEX) as folder:
            index = read_versioned(folder / _INDEX, *_FORMAT, Index)
        present = set(checkpoint_steps(files)) - self.damaged
        usable = {step: nelbo for step, nelbo in index.checkpoints.items() if step in present}
        is_vacant = not index.checkpoints and index.model_step is None
        return Contents(commit, files, replace(index, checkpoints=usable), is_vacant)

    def refuse_others(self, contents: Contents, run_id: str | None) -> None:
        """Refuse another run's repo, or another model's. A run without an id may continue the repo's run."""
        index = contents.index
        if index.run_id is None:
            if theirs := next((name for name in contents.files if name.endswith(_MODEL_SUFFIXES)), None):
                raise HubError(
                    f"hub.repo_id={self.id} holds another model ({theirs}), which this run would overwrite. "
                    f"Name a new repo; init_from={self.id} starts from that model's weights."
                )
        elif run_id != index.run_id and (run_id or not index.checkpoints) and not contents.is_vacant:
            fix = (
                "Name a new repo, or continue that run in a new run_dir"
                if index.checkpoints
                else "Name a new repo"
            )
            raise HubError(f"hub.repo_id={self.id} holds another run, which this one would overwrite. {fix}.")

    def manifest(self, contents: Contents, step: int) -> folders.Manifest | None:
        """Return a checkpoint's manifest, or None if it is damaged."""
        with tempfile.TemporaryDirectory() as scratch:
            self._download_all([f"{place_of(step)}/{folders.MANIFEST}"], contents.commit, Path(scratch))
            manifest = folders.Manifest.try_read(Path(scratch, place_of(step)))
        if manifest is None:
            self._pass_over(step, f"{folders.MANIFEST} cannot be read")
        return manifest

    def newest_settings(self) -> dict[str, Any] | None:
        """Return the newest checkpoint's settings. A repo that cannot be read gives None, and `open` reports it."""
        with suppress(HubError):
            contents = retried(f"Reading hub.repo_id={self.id}", self.contents, tries=3)
            for step in sorted(contents.index.checkpoints, reverse=True):
                if manifest := self.manifest(contents, step):
                    return manifest.settings
        return None

    def run_id(self) -> str | None:
        return (self.newest_settings() or {}).get(folders.RUN_ID)

    def fetch(self, contents: Contents, step: int, run_dir: Path, root: Path) -> Path | None:
        """Download a checkpoint into `root`, and the run's files into `run_dir`. Return None if it is damaged."""
        log.info(f"Downloading step {step} from {self.id}")
        scratch = (
            run_dir / ".download"
        )  # the client renames its downloads, which a bucket at `root` cannot do
        draft = scratch / place_of(step)
        names = [name for name in contents.files if name.startswith(f"{place_of(step)}/")]
        self._download_all(names, contents.commit, scratch)
        manifest = folders.Manifest.read(draft)
        # A manifest may come from anyone, so it may name only files that were downloaded.
        absent = [name for name in manifest.files if f"{place_of(step)}/{name}" not in names]
        damage = f"{absent[0]} is missing" if absent else find_damage(draft, manifest.files)
        if damage:
            shutil.rmtree(scratch)
            self._pass_over(step, damage)
            return None
        self.fetch_run_files(contents, run_dir)
        folder = folders.named(root, step)
        folders.begin(folder)  # one that is there already is damaged, or this would not have been fetched
        for name in manifest.files:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.move(draft / name, folder / name, shutil.copyfile)
        folders.commit(folder, manifest)
        shutil.rmtree(scratch)
        return folder

    def fetch_run_files(self, contents: Contents, run_dir: Path) -> None:
        names = [f"run/{name}" for name in _RUN_FILES if f"run/{name}" in contents.files]
        with tempfile.TemporaryDirectory() as scratch:
            for file in self._download_all(names, contents.commit, Path(scratch)):
                with file.open("rb") as lines:
                    write_whole(run_dir / file.name, lines)

    def has_users_card(self, contents: Contents) -> bool:
        """Return whether the repo has a card that a person wrote or edited."""
        if CARD not in contents.files:
            return False
        if contents.index.model_step is not None and RECORD in contents.files:
            with suppress(UserError), self._downloaded(contents.commit, CARD, RECORD) as folder:
                return checksum(folder / CARD) != History.read(folder).card
        return True

    def commit(
        self,
        parent: Contents,
        index: Index,
        add: dict[str, Path],
        delete: Collection[str],
        run_dir: Path,
        message: str,
    ) -> None:
        """Commit these changes, together with `index` and the run's own files."""
        operations: list[Any] = [
            huggingface_hub.CommitOperationDelete(name) for name in delete if name not in add
        ]
        with tempfile.TemporaryDirectory() as scratch:
            write_versioned(Path(scratch, "index.json"), *_FORMAT, asdict(index))
            for name in _RUN_FILES:
                if (run_dir / name).exists():  # a copy, since training goes on appending to the metrics
                    shutil.copyfile(run_dir / name, Path(scratch, name))
            files = add | {f"run/{file.name}": file for file in Path(scratch).iterdir()}
            operations += [huggingface_hub.CommitOperationAdd(name, file) for name, file in files.items()]
            self.api.create_commit(self.id, operations, commit_message=message, parent_commit=parent.commit)
        self.damaged -= index.checkpoints.keys()
        if delete and self.settings.squash:
            try:
                retried(f"Squashing {self.id}", lambda: self.api.super_squash_history(self.id), tries=1)
            except HubError as error:  # the next one makes up for it
                log.warning(str(error))

    def free_storage(self) -> None:
        """Delete the run's large files that no branch or tag holds any more, since they count against the quota."""
        stored = self.api.list_lfs_files(self.id)
        ours = [
            file
            for file in stored
            if is_checkpoint_file(file.filename) or file.filename == "run/metrics.jsonl"
        ]
        if not ours:
            return
        refs = self.api.list_repo_refs(self.id)
        needed = set()
        for commit in {ref.target_commit for ref in (*refs.branches, *refs.tags)}:
            for entry in self.api.list_repo_tree(self.id, recursive=True, revision=commit):
                if lfs := getattr(entry, "lfs", None):
                    needed.add(lfs.sha256)
        stale = [file for file in ours if file.file_oid not in needed]
        if needed and stale:
            # Rewriting the history would change every commit's hash, which users may have pinned.
            self.api.permanently_delete_lfs_files(self.id, stale, rewrite_history=False)

    def _claim(self, create: bool) -> None:
        if create:
            self.api.create_repo(self.id, private=self.settings.private, exist_ok=True, token=token())
        self.api.auth_check(self.id, write=True)
        self._head()

    def _head(self) -> str:
        """Return the latest commit. Each upload asks for it first, so none goes to a repo that was made public."""
        info = self.api.model_info(self.id)
        if self.settings.private and not info.private:
            raise HubError(
                f"hub.repo_id={self.id} is public, and would show the run's weights, config and metrics. Make it "
                "private, name another, or set hub.private=false if that is meant."
            )
        return str(info.sha)

    @contextmanager
    def _downloaded(self, commit: str, *names: str) -> Iterator[Path]:
        """Yield a temporary folder with these files. The caller retries."""
        with tempfile.TemporaryDirectory() as scratch:
            for name in names:
                self.api.hf_hub_download(self.id, name, revision=commit, local_dir=scratch)
            yield Path(scratch)

    def _download_all(self, names: list[str], commit: str, folder: Path) -> list[Path]:
        def download(name: str) -> Path:
            retried(
                f"Downloading from {self.id}",
                lambda: self.api.hf_hub_download(self.id, name, revision=commit, local_dir=folder),
            )
            return folder / name

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(download, names))

    def _pass_over(self, step: int, damage: str) -> None:
        self.damaged.add(step)
        log.warning(f"Passing over step {step} in {self.id}, which is damaged: {damage}.")
