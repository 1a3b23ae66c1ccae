# 0.16M parameters in the layers: for recipe=sudoku.
defaults: [auto, _self_]

dim: 64
layers: 3
