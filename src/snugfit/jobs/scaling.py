"""Parsing of --workers and --ray-address."""

import re

from snugfit.core.errors import UserError
from snugfit.jobs.options import WorkerOptions
from snugfit.launch.launcher import Scaling


def ray_scaling(options: WorkerOptions) -> Scaling | None:
    """Return the Ray workers that the options ask for, or None to work in this process."""
    least, most = 1, None
    if text := options.workers:
        found = re.fullmatch(r"(\d+)(?::(\d+))?", text)
        least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 0 < least <= most:
            raise UserError(
                f"--workers must be a number such as 4, or a range such as 2:8, not {text}."
            )
    if not options.ray_address and most in (None, 1):
        return None
    return Scaling(least, most, options.device, options.ray_address, options.max_restarts)
