"""One training run: from a composed config to built objects, a plan and a run folder."""
