layers:
  _target_: mdlm.diagnostics.LayerNorms
