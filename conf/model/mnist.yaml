# The size of triloy8/diffusionLM's MNIST model: 8.4M parameters in the layers.
defaults: [shared/transformer, _self_]

_target_: mdlm.models.ImageTransformer
dim: 256
layers: 8
heads: 16
ff_dim: 1024
tied_head: false
rope_theta: 10000.0
rope_axes: 1  # 1 turns with a pixel's place in the sequence; 2 with its line and its column
learned_positions: false  # true adds an embedding of each pixel's place
