# TorchDiff's network: told the noise level, with a stack of layers for each band of it. See docs/torchdiff.md.
_target_: mdlm.models.banded.BandedTransformer
dim: 512
bands: 3  # equal ranges of the masking rate, each with its own layers
layers: 6  # in each band
heads: 8
head_dim: 64
ff_dim: 1408
rope_theta: 50000.0
norm_eps: 1.0e-6
train_band: all  # or the one band to train, where 0 is the noisiest
embedding_from: null  # start from the embedding of this Llama-style model: a Hub id or a folder
train_embedding: true  # false freezes it
shared_conditioning: true  # false: each band has its own time matrices and final norm, as in TorchDiff 0.1.74
shared_embedding: true  # false: each band has its own, as after merging bands that were trained apart
