"""A run's report.html and model card."""
