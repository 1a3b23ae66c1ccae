defaults:
  - mdlm
  - _self_

block_size: 16
