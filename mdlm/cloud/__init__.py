"""Training on Hugging Face Jobs: from a command line to an `Order`, to a priced `Job`, to its outcome."""
