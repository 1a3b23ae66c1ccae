# Only the run folder and the terminal, which are always on. List others: tracker=[wandb,tensorboard]
