# The weights of init_from are frozen, and each matrix of the layers learns an update of low rank.
_target_: mdlm.models.LoRA
rank: 16  # of each update
alpha: 32  # an update is multiplied by alpha / rank
