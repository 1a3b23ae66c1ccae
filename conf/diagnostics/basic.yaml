# Only what is always on: the loss by masking rate and by source. List others: diagnostics=[layers,profiler]
