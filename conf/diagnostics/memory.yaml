memory:
  _target_: mdlm.diagnostics.MemorySnapshots
  every: 500  # steps; step 1 is recorded too
