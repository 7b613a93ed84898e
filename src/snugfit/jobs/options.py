"""Every option, declared once: as a flag, a keyword argument and a key in a config file.

None means that the value follows from the model and the data.
"""

from dataclasses import dataclass, field
from typing import Any, Literal


def _option(
    group: str,
    help: str,
    default: Any = None,
    *,
    least: float = 0,
    above: float | None = None,
    below: float | None = None,
    per_leg: bool = False,
) -> Any:
    """`per_leg` options may differ each time a run is resumed; the others define the run."""
    limits = {"least": least, "above": above, "below": below}
    return field(
        default=default, metadata={"group": group, "help": help, "per_leg": per_leg, **limits}
    )


GROUPS = "Data", "Model", "Training", "Validation", "Running"
_DATA, _MODEL, _TRAINING, _VALIDATION, _RUN = GROUPS


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to run a trained model."""

    max_length: int | None = _option(_MODEL, "Cut texts to this many tokens.", least=1)
    allow_pickle: bool = _option(
        _MODEL, "Accept a model whose only weights are pytorch_model.bin.", False, per_leg=True
    )
    device: str = _option(_RUN, "auto, cpu, mps, cuda or cuda:N.", "auto", per_leg=True)
    precision: Literal["auto", "fp32", "bf16"] = _option(
        _RUN, "auto trains in bf16 where that is fast, and scores in fp32.", "auto", per_leg=True
    )
    micro_batch_tokens: int | None = _option(
        _RUN, "The most tokens in one pass. Lower it to save memory.", least=1, per_leg=True
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ModelOptions):
    text: tuple[str, ...] = _option(_DATA, "The text's column; twice for pairs.", ())
    header: bool | None = _option(_DATA, "Whether the first line holds column names.")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(PredictOptions):
    label: str | None = _option(_DATA, "The label's column.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(EvaluateOptions):
    task: Literal["auto", "classify"] = _option(_DATA, "What to learn.", "auto")

    model: str = _option(_MODEL, "A hub name, a folder, or fast, best or multilingual.", "fast")
    tokenizer: str | None = _option(_MODEL, "Use this tokenizer instead of the model's own.")
    new_head: bool = _option(_MODEL, "Discard a fine-tuned model's head and labels.", False)
    dropout: float | None = _option(_MODEL, "The rate of every kind of dropout.", below=1)
    attention_dropout: float | None = _option(_MODEL, "The rate in attention alone.", below=1)

    warm_start: bool | None = _option(
        _TRAINING, "First fit the head on frozen features; the default for single texts."
    )
    epochs: float | None = _option(_TRAINING, "Passes over the data; 0 stops after the warm start.")
    max_steps: int | None = _option(_TRAINING, "Train this many steps, or to the end of --epochs.")
    batch_size: int | None = _option(_TRAINING, "Rows in each optimizer step.", least=1)
    lr: float | None = _option(_TRAINING, "The peak learning rate.")
    warmup: float = _option(_TRAINING, "Warm-up steps or, below 1, their share of all steps.", 0.1)
    schedule: Literal["linear", "cosine", "constant"] = _option(
        _TRAINING, "How the rate falls after the warm-up.", "linear"
    )
    weight_decay: float = _option(_TRAINING, "AdamW's decay; none on biases and norms.", 0.01)
    adam_epsilon: float = _option(_TRAINING, "AdamW's epsilon.", 1e-8, above=0)
    max_grad_norm: float = _option(_TRAINING, "Clip the gradient to this norm; 0 does not.", 1.0)
    class_weights: Literal["none", "balanced"] = _option(
        _TRAINING, "balanced makes rare classes count as much as common ones.", "none"
    )
    seed: int = _option(_TRAINING, "Decides the order of rows, dropout and a new head.", 0)

    eval_share: float | None = _option(
        _VALIDATION, "The share of rows held out when there is no --eval; 0 for none.", below=1
    )
    eval_every: int | None = _option(_VALIDATION, "Steps between validations.", least=1)
    patience: int | None = _option(
        _VALIDATION, "Stop after this many validations without progress; 0 never stops."
    )

    checkpoint_every: int | None = _option(
        _RUN, "Also save a checkpoint every this many steps.", least=1, per_leg=True
    )
    checkpoint_minutes: float = _option(
        _RUN, "Save a checkpoint this often.", 5.0, above=0, per_leg=True
    )
    overwrite: bool = _option(_RUN, "Discard the run that is in --out.", False, per_leg=True)
