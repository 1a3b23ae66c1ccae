"""From a command line to built objects. Only this package knows Hydra."""
