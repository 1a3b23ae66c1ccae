"""From a composed config to a finished run, in this process or in ranks that it starts."""

import logging
from typing import Any

from mdlm.config.instantiate import check_group, checked
from mdlm.hub.repo import HubSettings
from mdlm.parallel import launch, world
from mdlm.run import folder, job, typed, uploads
from mdlm.run.setup import Setup

log = logging.getLogger(__name__)


def checked_setup(config: dict[str, Any], overrides: list[str]) -> Setup:
    setup = Setup(typed.apply_typed(config, typed.typed_keys(overrides)))
    typed.check_typed(setup, typed.typed_keys(overrides))
    if str(config["data"].get("path")).startswith("bundled:"):
        log.info("This is the bundled demo text. Name your own with data.path=FILE_OR_FOLDER.")
    else:
        typed.name_demo_settings(setup, typed.typed_keys(overrides))
    return setup


def train(config: dict[str, Any], overrides: list[str]) -> job.Outcome:
    if config["run_dir"] is None:
        config["run_dir"] = folder.fresh_name()
    config = world.agreed(config)
    if not config["dry_run"]:  # before the data is fetched and tokenised
        typed.warn_of_random_weights(config, overrides)
        if "hub" in config:
            uploads.check_access(
                HubSettings(**checked(HubSettings, check_group(config["hub"], "hub"), "hub"))
            )
    setup = checked_setup(config, overrides)
    if setup.run.dry_run:
        from mdlm.run.dry import dry_run

        dry_run(setup)
        return job.Outcome(nelbo=None, stopped_by=None)
    line = ["mdlm", "train", *overrides]
    if launch.starts_processes(setup.hardware):
        return launch.start(job.train_rank, {"config": setup.config, "command": line}, setup.hardware)
    return job.train(setup, line)
