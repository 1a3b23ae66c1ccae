defaults: [command, _self_]

checkpoint: ???  # a run folder, a checkpoint's folder, a model's folder or a Hub repo
output: ???  # a new or empty folder, or an earlier export
dtype: float32  # of the weights: float32, bfloat16 or float16
layout: auto  # mdlm, or original for that of the model that it was imported from; auto: original for an encoder and for an adapter over an import
merge: true  # add an adapter to its base; false: write it alone, in PEFT's format
base: null  # where an adapter's base is now; null: where it was
