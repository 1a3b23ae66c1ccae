# @package sampler
# What every sampler has, beside its pace, order and cache.
_target_: mdlm.sampling.Sampler
block_size: null  # finish this many tokens at a time, left to right
temperature: 1.0  # 0 takes the likeliest token
top_k: null  # draw from only this many of the likeliest tokens; null: all
top_p: 1.0  # draw from only the likeliest tokens that together reach this probability
guidance: 0.0  # classifier-free; doubles the batch
eos_last: false  # reveal end tokens after all other candidates
stop_at_eos: true  # cut a sample at its first end token
