defaults: [command, _self_]

sweep: ???  # a folder of run folders, at any depth
output: null  # a folder; null: report/ in the sweep's
baseline: null  # an arm's name, or key=value,key=value; null: the arm nearest to the usual values and the defaults
metric: val/nelbo  # what to compare: any of metrics.jsonl
maximize: false  # true if higher is better
target: null  # count the tokens until the metric gets here; null: the baseline's worst final value
