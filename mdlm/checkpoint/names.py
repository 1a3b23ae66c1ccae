"""Whether a name is a place on disk or a Hub repo. It needs no torch, so commands can ask first."""

import difflib
from pathlib import Path

from mdlm.core.hub_client import is_repo_id, split_revision
from mdlm.errors import UserError

_CHOICES = "Name a run folder, a checkpoint's folder, a model's folder or a Hub repo."


def on_disk(name: str | Path, key: str = "checkpoint") -> Path | None:
    """None if `name` can only be a repo's id. What can be neither is refused."""
    try:
        path = Path(name).expanduser()
        if str(name) and path.exists():
            return path
        if is_repo_id(split_revision(str(name))[0]) and not path.parent.exists():
            return None
        beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    except (OSError, RuntimeError) as error:  # the second is for an unknown user's home
        raise UserError(f"{key}={name} cannot be read: {str(error).rstrip('.')}. {_CHOICES}") from None
    near = difflib.get_close_matches(path.name, beside, n=1)
    raise UserError(
        f"{key}={name} does not exist. " + (f"Did you mean {path.with_name(near[0])}?" if near else _CHOICES)
    )
