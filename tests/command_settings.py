"""Imported before torch, this gives a test's own process the quick start of the command."""

from snugfit.core.tuning import tune_process

tune_process()
