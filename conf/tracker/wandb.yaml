wandb:
  _target_: mdlm.tracking.WandbTracker
  project: ${oc.env:WANDB_PROJECT,mdlm}  # it is created if need be
  entity: null  # the user or team; null: $WANDB_ENTITY, or else the key's own
  timeout: 30  # seconds to connect before going offline, and to finish uploading at the end
