memory:
  _target_: mdlm.diagnostics.MemorySnapshots
  every: 500  # steps between snapshots of CUDA's allocator; step 1 is recorded too
