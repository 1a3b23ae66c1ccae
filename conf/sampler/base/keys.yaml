# @package sampler
# What every sampler has, beside its pace, order and cache.
_target_: mdlm.sampling.Sampler
block_size: null  # finish this many tokens at a time, left to right
temperature: 1.0  # 0 takes the likeliest token
top_k: null
top_p: 1.0
guidance: 0.0  # classifier-free; doubles the batch
eos_last: false  # reveal end tokens after all other candidates
stop_at_eos: true
