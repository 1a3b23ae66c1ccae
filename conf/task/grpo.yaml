# Reinforcement learning from a reward function.
defaults:
  - _self_
  - estimator: trajectory  # of a completion's log-probability

_target_: mdlm.training.tasks.GRPO
reward: null  # required: a function score(prompts, completions, **columns), as MODULE.FUNCTION
group_size: 8  # completions of each prompt
length: auto  # the most tokens of a completion; auto: as it was post-trained, or what its context leaves, up to 256
beta: 0.0  # the weight of the reference model: for grpo, of the KL from it; for dpo, of the margin over it
chat: auto  # put a prompt of plain text through the chat template; auto: if the model was trained on chat
