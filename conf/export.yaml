defaults: [command, _self_]

checkpoint: ???  # a run folder, a checkpoint's folder, a model's folder or a Hub repo
output: ???  # a new or empty folder, or an earlier export
dtype: float32  # of the weights: float32, bfloat16 or float16
