profiler:
  _target_: mdlm.diagnostics.Traces
  every: 500  # steps between traces
