"""What a job would find of the run that it continues. What it would refuse is refused before it is paid for."""

import torch

from mdlm.checkpoint import resume
from mdlm.checkpoint.folders import MANIFEST, Manifest
from mdlm.cloud.bundle import Bundle
from mdlm.hub.repo import Repo
from mdlm.training import start
from mdlm.training.spec import RunSpec


def is_finished(spec: RunSpec, bundle: Bundle) -> bool:
    """Whether the run's repo has its final model."""
    if not spec.hub.repo_id:
        return False
    repo = Repo(spec.hub)
    contents = repo.open()
    repo.refuse_others(contents, None)
    saved = contents.index.checkpoints
    if not saved or not (manifest := repo.manifest(contents, max(saved))):
        return False
    steps, changed = _changes(spec, manifest)
    if (moved := bundle.values.get("init_from")) and moved == manifest.settings.get("init_from"):
        changed.pop("init_from", None)  # the job knows it by its place in the bundle
    elif moved:
        changed["init_from"] = f"{manifest.settings.get('init_from')} -> {moved}"
    resume.refuse_changes(changed, spec.run.allow_changes, f"The run in {repo.id}", "hub.repo_id")
    return contents.index.model_step == steps


def check_resume_from(spec: RunSpec, bundle: Bundle) -> None:
    if file := bundle.files.get(f"{bundle.values.get('resume_from')}/{MANIFEST}"):
        _, changed = _changes(spec, Manifest.read(file.parent))
        free = ("init_from",) if spec.run.resume_optimizer else ("init_from", "optimizer.")
        changed = {key: change for key, change in changed.items() if not key.startswith(free)}
        resume.refuse_changes(changed, spec.run.allow_changes, file.parent, "resume_from")


def _changes(spec: RunSpec, manifest: Manifest) -> tuple[int, dict[str, str]]:
    """The run's steps, and how it differs from a checkpoint, as far as can be told away from the machine."""
    dtype = torch.float32 if spec.hardware.precision == "fp32" else torch.bfloat16
    stream, changed = start.compare(spec, manifest, dtype)
    if spec.hardware.precision == "auto":
        changed.pop("hardware.precision", None)
    return stream.steps, changed
