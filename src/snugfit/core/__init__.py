"""What every layer shares: array layouts, errors, seeds, safe files and the console."""
