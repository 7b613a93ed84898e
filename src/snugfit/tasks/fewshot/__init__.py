"""The losses, patterns and ensembles of `fewshot`."""
