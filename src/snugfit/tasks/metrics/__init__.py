"""Evaluation metrics that take more than a few lines, or that several tasks share."""
