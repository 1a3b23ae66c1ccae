"""Save a dashboard for training runs as a new view of a wandb project.

  mdlm dashboard entity=my-team
  mdlm dashboard entity=my-team project=ablations name=Muon
  mdlm dashboard entity=my-team dry_run=true                   list its sections; needs no key

entity   the wandb user or team (default: $WANDB_ENTITY)
project  as tracker.wandb.project in training (default: $WANDB_PROJECT, or else mdlm)
name     of the view
"""

import logging

from mdlm.config.command import Config, run
from mdlm.errors import UserError

log = logging.getLogger("mdlm.dashboard")


def create(entity: str, project: str, name: str, dry_run: bool) -> None:
    from mdlm.tracking.tracker import require

    require("wandb_workspaces", "mdlm dashboard")
    import wandb

    from mdlm.tracking.workspace import dashboard

    view = dashboard(entity, project, name)
    for section in view.sections:
        log.info(f"{section.name}: {len(section.panels)} panels")
    if dry_run:
        return
    try:
        if not wandb.login(prompt=False, verify=False):
            raise UserError(
                "Saving a dashboard needs wandb online, with a key. Run wandb login, or set WANDB_API_KEY."
            )
        view.save()
    except wandb.Error as error:
        raise UserError(
            f"wandb did not save the dashboard: {str(error).rstrip('.')}. Check the network, the key, "
            f"and that the project {entity}/{project} exists; its first run creates it."
        ) from None
    log.info(f"The dashboard is at {view.url}")


def main(config: Config) -> None:
    from mdlm.config.instantiate import checked

    create(**checked(create, config))


if __name__ == "__main__":
    run("dashboard", main, __doc__, literal=["entity", "project", "name"])
