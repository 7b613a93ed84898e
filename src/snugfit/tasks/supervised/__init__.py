"""The tasks of `train`, one in each file."""
