defaults: [command, _self_]

kind: ???  # sudoku or countdown
output: ???  # a folder for train.jsonl, validation.jsonl and test.jsonl
count: 20000  # training puzzles, as far as there are so many
seed: 0  # of the puzzles and the splits
