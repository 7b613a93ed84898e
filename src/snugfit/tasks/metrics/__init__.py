"""Scores that take more than a few lines."""
