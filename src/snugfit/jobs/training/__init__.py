"""What every job that writes a run has in common."""
