"""The clock of a job with a budget."""

import time

from snugfit.models.hub import download_seconds


def job_time() -> float:
    """Return the time by a clock that stands still during downloads."""
    return time.time() - download_seconds()
