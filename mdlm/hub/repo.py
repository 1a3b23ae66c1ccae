"""The repo that holds one run. A checkpoint counts only once its manifest, which comes last, is there."""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pydantic

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import checksum
from mdlm.config.settings import HubSettings
from mdlm.core.hub_client import HubError, Unreachable, explained, retried, token
from mdlm.core.outputs import NewerFormat, read_versioned, write_whole
from mdlm.errors import UserError
from mdlm.interop import history
from mdlm.interop.release import CARD
from mdlm.interop.remote import checkpoint_steps, place_of

log = logging.getLogger(__name__)

RECORD = ("run.json", "config.yaml", "metrics.jsonl")  # of the run folder, kept under run/
_INDEX, _FORMAT, _VERSION = "run/index.json", "mdlm-hub", 1
_MODEL_SUFFIXES = ("config.json", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_PARALLEL_DOWNLOADS = 8
FREE_QUOTA = 100 * 10**9  # bytes of private storage in a free account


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
            step: folders.Score(nelbo, self.validations.get(step)) for step, nelbo in self.checkpoints.items()
        }

    def with_scores(self, scores: Mapping[int, folders.Score]) -> "Index":
        nelbos = {step: score.nelbo for step, score in scores.items()}
        return replace(
            self, checkpoints=nelbos, validations={step: scores[step].validation for step in scores}
        )


@dataclass(frozen=True)
class Contents:
    commit: str
    files: list[str]
    index: Index
    is_vacant: bool = False  # a run began its first upload here, and never finished it


def is_own_file(name: str) -> bool:
    """Whether a save writes a file of this name in the repo."""
    found = re.fullmatch(r"checkpoints/step_\d+/(.+)", name)
    return bool(found and folders.OUR_FILE.fullmatch(found[1]))


class Repo:
    def __init__(self, settings: HubSettings) -> None:
        from huggingface_hub import HfApi

        assert settings.repo_id
        self.id, self.settings, self.api = settings.repo_id, settings, HfApi(token=True)
        self.damaged: set[int] = set()  # steps that count as absent until they are uploaded again

    def check_access(self, create: bool = True) -> None:
        """One try, before the data is fetched. What a Hub that is down means for the run is left to `open`."""
        token()
        with suppress(Unreachable):
            if create or self.exists():
                retried(f"Writing to hub.repo_id={self.id}", lambda: self._claim(create), tries=1)

    def exists(self) -> bool:
        return retried(f"Reading hub.repo_id={self.id}", lambda: self.api.repo_exists(self.id), tries=1)

    def _claim(self, create: bool = True) -> None:
        if create:
            self.api.create_repo(self.id, private=self.settings.private, exist_ok=True, token=token())
        self.api.auth_check(self.id, write=True)
        self._head()

    def _head(self) -> str:
        """Return the latest commit. It is asked for before each upload, so none goes to a repo that was made public."""
        info = self.api.model_info(self.id)
        if self.settings.private and not info.private:
            raise HubError(
                f"hub.repo_id={self.id} is public, and would show the run's weights, config and metrics. Make it "
                "private, name another, or set hub.private=false if that is meant."
            )
        return str(info.sha)

    def open(self) -> Contents:
        """Create the repo if need be, and make sure that it can be written."""

        def check() -> Contents:
            self._claim()
            return self.contents()

        return retried(f"Writing to hub.repo_id={self.id}", check)

    def contents(self) -> Contents:
        commit = self._head()
        files = self.api.list_repo_files(self.id, revision=commit)
        if _INDEX not in files:
            return Contents(commit, files, Index())
        with tempfile.TemporaryDirectory() as folder:
            content = read_versioned(self._download(_INDEX, commit, Path(folder)), _FORMAT, _VERSION)
        try:
            index = pydantic.TypeAdapter(Index).validate_python(content)
        except pydantic.ValidationError:
            raise HubError(f"{_INDEX} in {self.id} is damaged. Restore it from an earlier commit.") from None
        present = set(checkpoint_steps(files)) - self.damaged
        held = {step: nelbo for step, nelbo in index.checkpoints.items() if step in present}
        is_vacant = not index.checkpoints and index.model_step is None
        return Contents(commit, files, replace(index, checkpoints=held), is_vacant)

    def refuse_others(self, contents: Contents, run_id: str | None) -> None:
        """A run with no id yet may take over the repo's, if there is a checkpoint to continue from."""
        index = contents.index
        if index.run_id is None:
            theirs = next((name for name in contents.files if name.endswith(_MODEL_SUFFIXES)), None)
            if theirs:
                raise HubError(
                    f"hub.repo_id={self.id} holds another model ({theirs}), which this run would overwrite. "
                    f"Name a new repo; init_from={self.id} starts from that model's weights."
                )
        elif run_id != index.run_id and (run_id or not index.checkpoints) and not contents.is_vacant:
            raise HubError(
                f"hub.repo_id={self.id} holds another run, which this one would overwrite. Name a new repo"
                + (", or continue that run in a new run_dir." if index.checkpoints else ".")
            )

    def manifest(self, contents: Contents, step: int) -> folders.Manifest | None:
        """None if it is damaged."""
        name = f"{place_of(step)}/{folders.MANIFEST}"
        with tempfile.TemporaryDirectory() as folder:
            file = retried(f"Reading {self.id}", lambda: self._download(name, contents.commit, Path(folder)))
            try:
                return folders.Manifest.read(file.parent)
            except NewerFormat:
                raise
            except UserError:
                self._pass_over(step, f"{folders.MANIFEST} cannot be read")
                return None

    def newest_settings(self) -> dict[str, Any] | None:
        """None if the repo holds no checkpoint, or cannot be read now. `open` reports the latter."""
        with suppress(HubError), explained(self.id, ""):
            contents = self.contents()
            for step in sorted(contents.index.checkpoints, reverse=True):
                if manifest := self.manifest(contents, step):
                    return manifest.settings
        return None

    def fetch(self, contents: Contents, step: int, run_dir: Path, root: Path) -> Path | None:
        """Put a checkpoint under `root`, unless it proves damaged."""
        log.info(f"Downloading step {step} from {self.id}")
        # Not straight into `root`, which may be a bucket: the client renames what it has downloaded.
        scratch, final = run_dir / ".download", folders.named(root, step)
        names = [name for name in contents.files if name.startswith(f"{place_of(step)}/")]
        self._download_all(names, contents.commit, scratch)
        draft = scratch / place_of(step)
        manifest = folders.Manifest.read(draft)
        inside = [name for name in manifest.files if f"{place_of(step)}/{name}" in names]
        missing = next((f"{name} is missing" for name in manifest.files if name not in inside), None)
        if damage := missing or manifest.damage(draft, inside):
            shutil.rmtree(scratch)
            self._pass_over(step, damage)
            return None
        self.fetch_record(contents, run_dir)
        folders.remove(final)  # damaged, or it would not have been fetched
        for name in [*inside, folders.MANIFEST]:
            (final / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft / name, final / name, shutil.copyfile)
        shutil.rmtree(scratch)
        return final

    def fetch_record(self, contents: Contents, run_dir: Path) -> None:
        names = [f"run/{name}" for name in RECORD if f"run/{name}" in contents.files]
        with tempfile.TemporaryDirectory() as folder:
            for file in self._download_all(names, contents.commit, Path(folder)):
                with file.open("rb") as lines:
                    write_whole(run_dir / file.name, lines)

    def has_our_card(self, contents: Contents) -> bool:
        """Whether the repo's card is as a run uploaded it, and so may be replaced."""
        if contents.index.model_step is None or history.RECORD not in contents.files:
            return False
        with tempfile.TemporaryDirectory() as folder, suppress(UserError):
            card, _ = (self._download(name, contents.commit, Path(folder)) for name in (CARD, history.RECORD))
            return checksum(card) == history.History.read(Path(folder)).card
        return False

    def commit(
        self,
        before: Contents,
        index: Index,
        add: Mapping[str, Path | bytes],
        delete: Collection[str],
        message: str,
    ) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        text = json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(index)}, indent=2) + "\n"
        added = [CommitOperationAdd(*each) for each in {**add, _INDEX: text.encode()}.items()]
        deleted = [CommitOperationDelete(name) for name in delete if name not in add]
        self.api.create_commit(
            self.id, [*deleted, *added], commit_message=message, parent_commit=before.commit
        )
        self.damaged -= index.checkpoints.keys()
        if deleted and self.settings.squash:
            try:
                retried(f"Squashing {self.id}", lambda: self.api.super_squash_history(self.id), tries=1)
            except HubError as error:  # the next one makes up for it
                log.warning(str(error))

    def free_storage(self) -> None:
        """Delete the run's large files that no branch or tag holds any more, since they count against the quota."""
        from huggingface_hub.hf_api import RepoFile

        stored = self.api.list_lfs_files(self.id)
        ours = [file for file in stored if is_own_file(file.filename) or file.filename == "run/metrics.jsonl"]
        if not ours:
            return
        refs = self.api.list_repo_refs(self.id)
        needed = set()
        for commit in {ref.target_commit for ref in (*refs.branches, *refs.tags)}:
            tree = self.api.list_repo_tree(self.id, recursive=True, revision=commit)
            needed |= {entry.lfs.sha256 for entry in tree if isinstance(entry, RepoFile) and entry.lfs}
        stale = [file for file in ours if file.file_oid not in needed]
        # Rewriting the history would change every commit's hash, which users may have pinned.
        if needed and stale:
            self.api.permanently_delete_lfs_files(self.id, stale, rewrite_history=False)

    def _download_all(self, names: list[str], commit: str, folder: Path) -> list[Path]:
        def download(name: str) -> Path:
            return retried(f"Downloading from {self.id}", lambda: self._download(name, commit, folder))

        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(download, names))

    def _download(self, name: str, commit: str, folder: Path) -> Path:
        return Path(self.api.hf_hub_download(self.id, name, revision=commit, local_dir=folder))

    def _pass_over(self, step: int, damage: str) -> None:
        self.damaged.add(step)
        log.warning(f"Passing over step {step} in {self.id}, which is damaged: {damage}.")
