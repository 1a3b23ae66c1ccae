# Changes to the training noise, for any objective. List some: tweaks=[truncate,skip_end]
