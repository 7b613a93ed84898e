"""The phases of a pre-training run, and their defaults, which docs/pretraining.md lists."""

import math
from dataclasses import dataclass, replace
from typing import Any

from snugfit.core.errors import UserError, quoted
from snugfit.jobs import defaults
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


def resolve_phase(
    options: PretrainOptions, config: Any, length: int, rows: int, tokens: int
) -> Phase:
    """Resolve the defaults of a phase whose epoch has this many rows and tokens."""
    batch_size = options.batch_size or (32 if tokens < 10**8 else 256)
    limits = [] if options.max_steps is None else [options.max_steps * batch_size]
    if options.epochs is not None:
        limits.append(math.ceil(round(options.epochs * rows, 6)))
    if not limits:
        steps, most = (10_000, 40) if options.arch else (1000, 10)
        limits.append(rows * min(math.ceil(steps * batch_size / rows), most))
    steps = -(-min(limits) // batch_size)
    lr = _lr(options, config) if options.lr is None else options.lr
    return Phase(length, batch_size, min(limits), lr, defaults.warmup_steps(options.warmup, steps))


def _lr(options: PretrainOptions, config: Any) -> float:
    """Choose the rate: from scratch, 1e-3 for 4 layers of width 256, down to BERT-base's 1e-4."""
    if options.optimizer == "lamb":  # whose step is a share of each tensor's size
        return 2e-3 if options.arch else 5e-4
    if config.is_encoder_decoder:  # T5's weights start far larger than BERT's
        return 1e-3 if options.arch else 3e-4
    if not options.arch:
        return defaults.fine_tuning_lr(config)
    scale = (256 / config.hidden_size) ** 1.5 * math.sqrt(4 / config.num_hidden_layers)
    return float(f"{1e-3 * min(scale, 1):.2g}")


def eval_share(tokens: int) -> float:
    """Return the fraction to hold out: 0.1%, but 32,768 to a million tokens, and never over 5%."""
    return min(max(tokens / 1000, 1 << 15), 1e6, 0.05 * tokens) / tokens


def eval_every(first: Phase, steps: int, eval_rows: int) -> int:
    """Space the validations: at most 20, taking no more than about a twentieth of the run."""
    return max(math.ceil(7 * eval_rows / first.batch_size), math.ceil(steps / 20), 1)
