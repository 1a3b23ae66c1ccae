reconstruction:
  _target_: mdlm.diagnostics.Reconstruction
  rates: [0.15, 0.5, 0.85]  # shares of the row to mask
  length: 128  # tokens to show
