defaults: [command, _self_]

sweep: ???  # a folder of run folders, at any depth
output: null  # a folder; null: report/ in the sweep's
baseline: null  # an arm's name, or key=value,key=value; null: the arm nearest to the usual values and the defaults
metric: null  # what to compare: any of metrics.jsonl; null: val/nelbo, or post-training's score
maximize: null  # true if higher is better; null: only for post-training's scores
target: null  # count the tokens until the metric gets here; null: the baseline's worst final value
