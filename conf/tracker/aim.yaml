aim:
  _target_: mdlm.tracking.AimTracker
  repo: .  # the folder that holds .aim, shared by the runs to compare
