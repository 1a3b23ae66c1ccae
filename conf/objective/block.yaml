defaults:
  - mdlm
  - _self_

block_size: 16  # tokens that are denoised together, given the clean ones before them
