reconstruction:
  _target_: mdlm.diagnostics.Reconstruction
  rates: [0.15, 0.5, 0.85]  # the masking rates to show
  length: 128  # tokens to show
