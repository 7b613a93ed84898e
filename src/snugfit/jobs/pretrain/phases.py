"""The phases of a pre-training run."""

import math
from dataclasses import dataclass, replace
from typing import Any

from snugfit.core.errors import UserError, quoted
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.parsing import parse

_OWN_OPTIONS = "batch_size", "lr", "warmup"


@dataclass(frozen=True)
class Phase:
    """The resolved settings of one pre-training phase.

    They are stored with the run, so that it resumes unchanged even if a later release has other
    rules.
    """

    max_length: int
    batch_size: int
    examples: int  # over all its steps, of which only the last can be short
    lr: float
    warmup_steps: int

    @property
    def steps(self) -> int:
        return -(-self.examples // self.batch_size)


def phase_options(options: PretrainOptions) -> list[PretrainOptions]:
    """Return the options of each phase. A run without --phase has one."""
    if not options.phase:
        return [options]
    if options.max_length is not None or options.epochs is not None:
        raise UserError(
            "--phase gives each phase its length and steps. Drop --max-length and --epochs."
        )
    phases, left = [], math.inf if options.max_steps is None else options.max_steps
    for text in options.phase:
        own = _parse_phase(text)
        own["max_steps"] = min(own["max_steps"], left)
        left -= own["max_steps"]
        phases.append(replace(options, **own))
    return [phase for phase in phases if phase.max_steps] or phases[:1]


def _parse_phase(text: str) -> dict[str, Any]:
    try:
        shape, *others = text.replace(" ", "").split(",")
        length, steps = map(int, shape.split(":"))
        own = {
            name.replace("-", "_"): int(value) if value.isdecimal() else float(value)
            for name, value in (other.split("=") for other in others)
        }
        if steps < 1 or own.keys() - set(_OWN_OPTIONS):
            raise ValueError
        own |= {"max_length": length, "max_steps": steps}
        checked = parse(PretrainOptions, own)
    except (ValueError, UserError):
        raise UserError(
            f"--phase {quoted(text)} is not LENGTH:STEPS. Write it as 128:9000 or, with its own "
            "settings, as 512:1000,batch-size=64,lr=1e-4,warmup=0.1."
        ) from None
    return {name: getattr(checked, name) for name in own}
