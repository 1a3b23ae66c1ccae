# Of the samplers that keep the entropy of real text, the best: see docs/sampling.md.
defaults:
  - first_hitting
