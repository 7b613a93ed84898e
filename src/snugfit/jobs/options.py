"""Every option, declared once: as a flag, a keyword argument and a key in a config file.

None means that the value follows from the model and the data.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from snugfit.data.files.hints import Hints
from snugfit.data.schema.task_schemas import SCHEMAS


def _option(
    group: str,
    help: str,
    default: Any = None,
    *,
    least: float = 0,
    above: float | None = None,
    below: float | None = None,
    may_change_on_resume: bool = False,
    metavar: str | None = None,
    choices: Collection[str] = (),
) -> Any:
    """Declare an option. Unless it `may_change_on_resume`, it is part of what defines a run."""
    limits = {"least": least, "above": above, "below": below, "choices": choices}
    shown = {"group": group, "help": help, "metavar": metavar}
    return field(
        default=default, metadata={"may_change_on_resume": may_change_on_resume, **shown, **limits}
    )


GROUPS = (
    _DATA := "Data",
    _FILES := "How the files are written",
    _TOKENIZER := "Tokenizer",
    _MODEL := "Model",
    _OBJECTIVE := "Objective",
    _METHOD := "Method",
    _PATTERNS := "Patterns: pet, ipet and adapet",
    _TRAINING := "Training",
    _OPTIMIZER := "Optimizer",
    _VALIDATION := "Validation",
    _TASK := "Tags, answers and written text",
    _RUN := "Running",
    _WORKERS := "Several workers",
)
_WORKERS_HELP = "Processes to use; by default, one for each core."
_PICKLE_HELP = "Accept a model whose only weights are pytorch_model.bin."
_RAY_HELP = "Join this Ray cluster, or auto. All of it is used unless --workers says less."


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each command has a subclass."""


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Options):
    text: tuple[str, ...] = _option(_DATA, "The text's column; twice for a pair.", ())
    header: bool | None = _option(_DATA, "Whether the first line holds column names.")


@dataclass(frozen=True, kw_only=True)
class TableOptions(ColumnOptions):
    """Each overrules a guess."""

    encoding: str | None = _option(_FILES, "Such as cp1251. UTF-8, UTF-16 and cp1252 are found.")
    separator: str | None = _option(_FILES, "comma, semicolon, tab, pipe, or any one character.")
    quote: Literal["double", "single", "none"] | None = _option(_FILES, "What encloses a cell.")
    skip_lines: int | None = _option(_FILES, "How many lines stand above the table.")
    sheet: str | None = _option(_FILES, "The sheet of a workbook.")
    layout: Literal["table", "lines", "labelled-lines"] | None = _option(
        _FILES, "Cells; a text on each line; or a label and then a text."
    )

    @property
    def hints(self) -> Hints:
        return Hints(**{f.name: getattr(self, f.name, f.default) for f in fields(Hints)})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How to run a trained model."""

    max_length: int | None = _option(_MODEL, "Cut texts to this many tokens.", least=1)
    allow_pickle: bool = _option(_MODEL, _PICKLE_HELP, False, may_change_on_resume=True)
    device: str = _option(
        _RUN, "auto, cpu, mps, cuda or cuda:N.", "auto", may_change_on_resume=True
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _option(
        _RUN,
        "auto trains in 16 bits where that is fast, and scores in fp32.",
        "auto",
        may_change_on_resume=True,
    )
    micro_batch_tokens: int | None = _option(
        _RUN,
        "The most tokens in one pass. Lower it to save memory.",
        least=1,
        may_change_on_resume=True,
    )


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(ModelOptions):
    workers: str | None = _option(
        _WORKERS,
        "Spread the work over N workers on Ray, or as many as there are from MIN to MAX.",
        may_change_on_resume=True,
        metavar="N|MIN:MAX",
    )
    ray_address: str | None = _option(
        _WORKERS, _RAY_HELP, may_change_on_resume=True, metavar="HOST:PORT"
    )
    max_restarts: int = _option(
        _WORKERS, "How often to go on after losing one.", 3, may_change_on_resume=True
    )


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    task: str = _option(
        _DATA,
        "auto infers it from the data or, once that is trained, the model.",
        "auto",
        choices=SCHEMAS,
    )
    overlap: int | None = _option(_TASK, "Tokens that a long text's neighbouring windows share.")
    max_answer_tokens: int | None = _option(_TASK, "The longest answer to look for.", least=1)
    no_answer_threshold: float | None = _option(
        _TASK, "Give no answer if that outscores the best one by more than this.", least=-math.inf
    )
    prefix: str | None = _option(_TASK, 'Goes before each input to write for, as in "summarize: ".')
    beams: int | None = _option(_TASK, "The width of the beam search; 1 is greedy.", least=1)
    max_new_tokens: int | None = _option(_TASK, "The longest text to write.", least=1)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(TaskOptions, ModelOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(TableOptions, LoadOptions, WorkerOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class PredictOptions(ScoringOptions):
    keep: tuple[str, ...] = _option(_DATA, "Copy this column into the output. Repeatable.", ())


@dataclass(frozen=True, kw_only=True)
class LabelOptions(TableOptions):
    label: str | None = _option(_DATA, "The label's column, or several with commas between.")
    label_map: tuple[str, ...] = _option(
        _DATA, "OLD=NEW: read a label of the file under another name. Repeatable.", ()
    )
    classes: str | None = _option(_DATA, "The names of numbered labels, in order.", metavar="FILE")
    decimal: Literal["point", "comma"] | None = _option(_FILES, "What parts a number's fraction.")
    skip_bad_rows: bool = _option(_FILES, "Count malformed rows and set them aside.", False)


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(LabelOptions):
    task: str = _option(_DATA, "auto infers it from the data.", "auto", choices=SCHEMAS)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(LabelOptions, ScoringOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    int8: bool = _option(_MODEL, "Quantise: smaller and faster, and a little less exact.", False)
    task: str = _option(
        _MODEL, "multilabel, for a checkpoint that does not say so.", "auto", choices=SCHEMAS
    )
    allow_pickle: bool = _option(_MODEL, _PICKLE_HELP, False)
    overwrite: bool = _option(_RUN, "Replace the export that is in --out.", False)


@dataclass(frozen=True, kw_only=True)
class LoopOptions(WorkerOptions):
    """What every command that trains has."""

    tokenizer: str | None = _option(_MODEL, "Use this tokenizer instead of the model's own.")
    dropout: float | None = _option(_MODEL, "The rate of every kind of dropout.", below=1)
    attention_dropout: float | None = _option(_MODEL, "The rate in attention alone.", below=1)

    epochs: float | None = _option(_TRAINING, "Passes over the data.")
    max_steps: int | None = _option(_TRAINING, "Train this many steps, or to the end of --epochs.")
    batch_size: int | None = _option(_TRAINING, "Rows in each optimizer step.", least=1)
    seed: int = _option(_TRAINING, "Decides new weights, the order of rows and dropout.", 0)

    lr: float | None = _option(_OPTIMIZER, "The peak learning rate.")
    warmup: float = _option(_OPTIMIZER, "Warm-up steps or, below 1, their share of all steps.", 0.1)
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] = _option(
        _OPTIMIZER, "How the rate falls after the warm-up; wsd first holds it.", "linear"
    )
    decay_power: float = _option(_OPTIMIZER, "The power of a polynomial schedule.", 0.5, above=0)
    decay_share: float = _option(
        _OPTIMIZER, "The share of steps over which wsd falls.", 0.2, above=0, below=1
    )
    weight_decay: float = _option(_OPTIMIZER, "The decay; none on biases and norms.", 0.01)
    adam_beta1: float = _option(_OPTIMIZER, "The decay rate of Adam's first moment.", 0.9, below=1)
    adam_beta2: float = _option(_OPTIMIZER, "The decay rate of its second moment.", 0.999, below=1)
    adam_epsilon: float = _option(_OPTIMIZER, "Added to the root of that moment.", 1e-8, above=0)
    max_grad_norm: float = _option(_OPTIMIZER, "Clip the gradient to this norm; 0 does not.", 1.0)

    eval_share: float | None = _option(
        _VALIDATION, "The share of the data held out to validate on; 0 for none.", below=1
    )
    eval_every: int | None = _option(_VALIDATION, "Steps between validations.", least=1)

    checkpoint_every: int | None = _option(
        _RUN, "Also save a checkpoint every this many steps.", least=1, may_change_on_resume=True
    )
    checkpoint_minutes: float = _option(
        _RUN, "Save a checkpoint this often.", 5.0, above=0, may_change_on_resume=True
    )
    activation_checkpointing: bool = _option(
        _RUN,
        "Save memory by running each layer again in the backward pass.",
        False,
        may_change_on_resume=True,
    )
    compile: bool = _option(
        _RUN,
        "Use CUDA graphs for large batches too, not only for small ones.",
        False,
        may_change_on_resume=True,
    )
    tensorboard: bool = _option(
        _RUN, "Also log to OUT/tensorboard.", False, may_change_on_resume=True
    )
    shard_optimizer: bool = _option(
        _WORKERS,
        "Give each worker only a part of the optimizer's state.",
        False,
        may_change_on_resume=True,
    )
    overwrite: bool = _option(
        _RUN, "Discard the run that is in --out.", False, may_change_on_resume=True
    )


@dataclass(frozen=True, kw_only=True)
class TuneOptions(LoopOptions):
    """What fine-tuning has, whatever the data."""

    model: str | None = _option(
        _MODEL, "A hub name, a folder, or fast (the default), best or multilingual."
    )
    lora: int | None = _option(
        _MODEL, "Train only adapters of this rank, then merge them.", least=1
    )
    new_head: bool = _option(_MODEL, "Discard a fine-tuned model's head and labels.", False)
    epochs: float | None = _option(_TRAINING, "Passes over the data; 0 stops after the warm start.")
    warm_start: bool | None = _option(
        _TRAINING, "First fit the head on frozen features; the default for single texts."
    )
    class_weights: Literal["none", "balanced"] = _option(
        _TRAINING, "balanced makes rare classes count as much as common ones.", "none"
    )
    patience: int | None = _option(
        _VALIDATION, "Stop after this many validations without progress; 0 never stops."
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(EvaluateOptions, TuneOptions):
    metric: str | None = _option(_VALIDATION, "The metric that picks the best model.")


@dataclass(frozen=True, kw_only=True)
class GlueOptions(TuneOptions):
    tasks: tuple[str, ...] = _option(_DATA, "Such as cola,rte; by default, all that are there.", ())
    seeds: int = _option(_TRAINING, "Runs of each task, counting up from --seed.", 3, least=1)
    # Each task has its dev set, so this is no option here.
    eval_share: None = field(default=None, init=False, metadata={"may_change_on_resume": True})


@dataclass(frozen=True, kw_only=True)
class FewshotOptions(LabelOptions, LoopOptions):
    labels: tuple[str, ...] = _option(
        _DATA, "A,B,C; or LABEL=WHAT IT MEANS, repeatable; or a file with one on each line.", ()
    )
    pool_rows: int | None = _option(_DATA, "Use at most this many unlabelled rows.", least=1)
    model: str | None = _option(
        _MODEL, "By default fast; or, with patterns, the masked LM distilroberta-base."
    )
    cloze_model: str | None = _option(_MODEL, "The masked LM that auto also asks, or none.")
    student: str | None = _option(_MODEL, "With patterns, the model to end in, if not --model.")

    method: Literal["auto", "pet", "ipet", "adapet", "setfit"] = _option(
        _METHOD, "auto needs no pattern; given one, it is pet.", "auto"
    )
    budget: float = _option(
        _METHOD, "Size the plan to take no longer than this.", 10.0, above=0, metavar="MINUTES"
    )
    preset: Literal["paper"] | None = _option(
        _METHOD, "The published settings, whatever they take."
    )
    adapt: int = _option(_METHOD, "First train the masked LM on the pool.", 0, metavar="STEPS")
    student_steps: int | None = _option(_METHOD, "Steps of learning from the pattern models.")
    student_lr: float | None = _option(_METHOD, "The peak learning rate of those steps.")
    temperature: float | None = _option(_METHOD, "Softens the teachers' scores.", above=0)

    pattern: tuple[str, ...] = _option(
        _PATTERNS, 'Such as "{mask} News: {text}". Repeatable.', (), metavar="TEXT"
    )
    verbalizer: tuple[str, ...] = _option(
        _PATTERNS, "What stands for a label at the mask. Repeatable.", (), metavar="LABEL=WORDS"
    )
    builtin: str | None = _option(
        _PATTERNS, "The paper's patterns for ag-news, yahoo, yelp, mnli, rte and others."
    )
    find_words: int | None = _option(_PATTERNS, "Let PETAL find N words for each label.", least=1)
    repetitions: int | None = _option(_PATTERNS, "Models for each pattern.", least=1)
    mlm_weight: float | None = _option(_PATTERNS, "The masked-LM loss's share.", below=1)
    merge: Literal["weighted", "mean"] = _option(
        _PATTERNS, "weighted goes by each pattern's accuracy before training.", "weighted"
    )
    generations: int | None = _option(_PATTERNS, "Of ipet, the first included.", least=2)
    growth: float = _option(_PATTERNS, "How ipet's training sets multiply.", 5.0, above=1)
    distill: bool = _option(_PATTERNS, "Or else keep the first pattern's own model.", True)

    warmup: float | None = _option(_OPTIMIZER, "Warm-up steps or, below 1, their share.")  # type: ignore[assignment]
    # A few rows are too few to choose a model by.
    eval_every: None = field(default=None, init=False, metadata={"may_change_on_resume": True})


@dataclass(frozen=True, kw_only=True)
class TextOptions(ColumnOptions):
    """How raw text becomes a token store."""

    format: Literal[
        "auto",
        "lines",
        "paragraphs",
        "sentences",
        "book",
        "jsonl",
        "csv",
        "parquet",
        "wikiextractor",
        "mediawiki",
        "wikitext",
    ] = _option(_DATA, "How the files are laid out; auto decides for each.", "auto")
    deduplicate: bool | None = _option(_DATA, "Keep only the first of identical documents.")
    tokenizer: str | None = _option(_TOKENIZER, "The model, or store, whose tokenizer to use.")
    vocab_size: int | None = _option(_TOKENIZER, "Train a tokenizer of this size.", least=16)
    tokenizer_type: Literal["wordpiece", "bpe", "unigram"] | None = _option(
        _TOKENIZER, "The kind to train; by default, wordpiece."
    )
    lowercase: bool | None = _option(_TOKENIZER, "Whether it ignores case; wordpiece's default.")


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(TextOptions):
    workers: int | None = _option(_RUN, _WORKERS_HELP, least=1, may_change_on_resume=True)
    ray_address: str | None = _option(
        _RUN, _RAY_HELP, may_change_on_resume=True, metavar="HOST:PORT"
    )
    overwrite: bool = _option(
        _RUN, "Discard the store that is in --out.", False, may_change_on_resume=True
    )


@dataclass(frozen=True, kw_only=True)
class MaskOptions(Options):
    mask_rate: float = _option(_OBJECTIVE, "The share of tokens to hide.", 0.15, above=0, below=1)
    whole_word: bool = _option(_OBJECTIVE, "Mask all of a word's tokens or none.", False)


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TextOptions, MaskOptions, LoopOptions):
    model: str | None = _option(_MODEL, "The model to continue: a hub name or a folder.")
    arch: Literal["bert", "roberta", "modernbert", "t5"] | None = _option(
        _MODEL, "Start a new model of this architecture."
    )
    size: Literal["tiny", "mini", "small", "base", "large"] | None = _option(
        _MODEL, "The size of a new model."
    )
    max_length: int | None = _option(_TRAINING, "Tokens in each row; by default, 128.", least=1)
    objective: Literal["mlm", "mlm+nsp", "mlm+sop", "span"] | None = _option(
        _OBJECTIVE, "What to learn; by default, span for T5 and mlm for the others."
    )
    span_length: float = _option(_OBJECTIVE, "The mean length of T5's spans.", 3.0, least=1)
    phase: tuple[str, ...] = _option(
        _TRAINING,
        "LENGTH:STEPS, once for each phase. May go on with ,batch-size=N ,lr=X and ,warmup=X.",
        (),
    )
    optimizer: Literal["adamw", "lamb"] = _option(_OPTIMIZER, "lamb is for huge batches.", "adamw")
    lamb_variant: Literal["nvidia", "deepspeed"] = _option(_OPTIMIZER, "Whose LAMB.", "nvidia")


@dataclass(frozen=True, kw_only=True)
class ShardsOptions(MaskOptions):
    format: Literal["hdf5", "lddl"] = _option(_DATA, "NVIDIA's HDF5, or LDDL's Parquet.", "hdf5")
    max_length: tuple[int, ...] = _option(
        _DATA, "Tokens in a row, once for each folder.", (128, 512), least=8, below=1 << 16
    )
    shards: int | None = _option(_DATA, "Training files for each length, or each bin.", least=1)
    bin_size: int = _option(_DATA, "The range of lengths in one of LDDL's bins.", 64, least=1)
    eval_share: float = _option(_DATA, "The share of documents for test files.", 0.0, below=1)
    dupe_factor: int = _option(_OBJECTIVE, "Passes over the text, each paired anew.", 5, least=1)
    short_share: float = _option(
        _OBJECTIVE, "The share of documents cut into shorter pairs.", 0.1, below=1
    )
    seed: int = _option(_OBJECTIVE, "Decides the pairs, their order and their masks.", 12345)
    workers: int | None = _option(_RUN, _WORKERS_HELP, least=1, may_change_on_resume=True)
    overwrite: bool = _option(
        _RUN, "Discard the shards that are in --out.", False, may_change_on_resume=True
    )
