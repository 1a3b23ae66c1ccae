"""What is refused once for a whole sweep, before anything is launched or written."""

import shutil

from mdlm.config.instantiate import instantiate
from mdlm.config.multirun import Multirun
from mdlm.core.hub_client import on_disk
from mdlm.core.secrets import is_secret
from mdlm.errors import UserError
from mdlm.parallel import cluster
from mdlm.sweeps import settings

_OUR_DATA = ("mdlm.data.Files", "mdlm.data.Images")


def check(plan: Multirun) -> None:
    if any(plan.folder.glob("metrics.jsonl")):
        raise UserError(
            f"{plan.folder} is one run's folder, and a sweep needs one for all its runs. "
            f"If that run is one of them, use run_dir={plan.folder.parent}"
        )
    if "submitit" in plan.launcher:
        _check_secrets(plan)
    if plan.launcher.endswith("SlurmLauncher"):  # whose nodes may see files that this machine does not
        if not shutil.which("srun"):
            raise UserError(
                "This machine has no Slurm. Use a login node, or rehearse with hydra/launcher=submitit_local."
            )
    elif cluster.is_only_task():
        _check_inputs(plan)


def _check_secrets(plan: Multirun) -> None:
    for key, value in settings.flat(plan.first).items():
        if is_secret(key) and (key in plan.swept or (value and not str(value).startswith("${oc.env:"))):
            raise UserError(
                f"{key} looks like a secret, and submitit stores each job's config and command line. "
                f"Put it in a variable, and give the key the one value '${{oc.env:NAME}}'."
            )


def _check_inputs(plan: Multirun) -> None:
    """The first arm's. What has a ${...} in it is left to each arm."""
    data = plan.first["data"]
    if isinstance(data, dict) and data.get("_target_") in _OUR_DATA and "${" not in str(data):
        built = instantiate(data, "data")
        built.check_paths()
        if built.path is None and not plan.first["dry_run"]:
            built.required_path()
    if not plan.folder.exists():  # arms that have saved no longer need the model that they started from
        for key in ("init_from", "resume_from"):
            if (name := plan.first[key]) and "${" not in str(name):
                on_disk(str(name), key)
