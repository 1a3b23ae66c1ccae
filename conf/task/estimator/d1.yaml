# One forward pass with the whole completion masked (diffu-GRPO).
_target_: mdlm.diffusion.estimators.OnePass
prompt_masking: 0.15  # the share of the prompt that is masked too
