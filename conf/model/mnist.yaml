# The size of triloy8/diffusionLM's MNIST model: 8.4M parameters in the layers.
_target_: mdlm.models.ImageTransformer
dim: 256
layers: 8
heads: 16
ff_dim: 1024
kv_heads: null
tied_head: false
norm_eps: 1.0e-6
rope_theta: 10000.0
rope_axes: 1  # 1 turns with a pixel's place in the row; 2 with its line and its column
learned_positions: false  # also add an embedding of each pixel's place
embedding_std: 0.02
init_scale: 1.0
