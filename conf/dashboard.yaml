defaults: [command, _self_]

entity: ${oc.env:WANDB_ENTITY,null}  # the wandb user or team; required
project: ${oc.env:WANDB_PROJECT,mdlm}  # as tracker.wandb.project in training
name: mdlm  # of the view
dry_run: false  # list the sections, save nothing
