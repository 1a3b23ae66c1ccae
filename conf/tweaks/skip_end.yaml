# End-of-text is left out of the training loss.
skip_end:
  _target_: mdlm.diffusion.SkipEnd
  end_id: null  # null: the tokenizer's
