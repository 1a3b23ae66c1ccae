tensorboard:
  _target_: mdlm.tracking.TensorBoardTracker
