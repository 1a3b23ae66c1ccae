# Preference optimisation, from pairs of a chosen and a rejected answer.
_target_: mdlm.training.tasks.DPO
beta: 0.2
draws: 2  # pairs of complementary masks in each ELBO
chat: auto
