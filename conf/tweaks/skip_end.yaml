# End-of-text is left out of the training loss.
skip_end:
  _target_: mdlm.diffusion.SkipEnd
  end_id: null  # of end-of-text, which is left out of the loss; null: the tokenizer's
