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
    most: float = math.inf,
    may_change_on_resume: bool = False,
    metavar: str | None = None,
    choices: Collection[str] = (),
) -> Any:
    """Declare an option in a group of --help.

    The options define a run, and must be the same when it resumes. The exceptions are those in the
    groups on running and on workers, and any other that `may_change_on_resume`.
    """
    limits = {"least": least, "above": above, "below": below, "most": most, "choices": choices}
    shown = {"group": group, "help": help, "metavar": metavar}
    may_change = may_change_on_resume or group in (_RUN, _WORKERS)
    return field(default=default, metadata={"may_change_on_resume": may_change, **shown, **limits})


GROUPS = (
    _SERVER := "Server",
    _DATA := "Data",
    _TOKENIZER := "Tokenizer",
    _MODEL := "Model",
    _OBJECTIVE := "Objective",
    _METHOD := "Method",
    _PATTERNS := "Patterns: pet, ipet and adapet",
    _TRAINING := "Training",
    _OPTIMIZER := "Optimizer",
    _VALIDATION := "Validation",
    _ANSWERS := "When not to answer",
    _TASK := "Tags, answers and written text",
    _SEARCH := "Search",
    _FILES := "How the files are written",
    _RUN := "Running",
    _WORKERS := "Several workers",
)
_WORKERS_HELP = "The number of processes; by default, one for each core."
_PICKLE_HELP = "Accept a model whose only weights are pytorch_model.bin."
_RAY_HELP = "The Ray cluster to join, or auto. All of it is used unless --workers limits that."


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of each command's options."""


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(Options):
    text: tuple[str, ...] = _option(_DATA, "The text column; twice for a pair.", ())
    header: bool | None = _option(_DATA, "Whether the first line holds column names.")


@dataclass(frozen=True, kw_only=True)
class TableOptions(ColumnOptions):
    """How to read a table. Each option overrides what would be detected."""

    encoding: str | None = _option(_FILES, "Such as cp1251. UTF-8/16 and cp1252 are detected.")
    separator: str | None = _option(_FILES, "comma, semicolon, tab, pipe, or any one character.")
    quote: Literal["double", "single", "none"] | None = _option(_FILES, "The quote character.")
    skip_lines: int | None = _option(_FILES, "Lines to skip before the table.")
    sheet: str | None = _option(_FILES, "The sheet of a workbook.")
    layout: Literal["table", "lines", "labelled-lines"] | None = _option(
        _FILES, "A plain table (no tool's export), a text on each line, or a label and a text."
    )

    @property
    def hints(self) -> Hints:
        return Hints(**{f.name: getattr(self, f.name, f.default) for f in fields(Hints)})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Options for running a model."""

    max_length: int | None = _option(_MODEL, "Truncate texts to this many tokens.", least=1)
    allow_pickle: bool = _option(_MODEL, _PICKLE_HELP, False, may_change_on_resume=True)
    device: str = _option(_RUN, "auto, cpu, mps, cuda or cuda:N.", "auto")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _option(
        _RUN, "auto trains in 16 bits where that is fast, and scores in fp32.", "auto"
    )
    micro_batch_tokens: int | None = _option(
        _RUN, "The token limit of a micro-batch. Lower it to save memory.", least=1
    )


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(ModelOptions):
    workers: str | None = _option(
        _WORKERS, "Use N Ray workers, or as many as fit from MIN to MAX.", metavar="N|MIN:MAX"
    )
    ray_address: str | None = _option(_WORKERS, _RAY_HELP, metavar="HOST:PORT")
    max_restarts: int = _option(_WORKERS, "Restarts allowed after losing a worker.", 3)


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    task: str = _option(
        _DATA, "auto infers it from the data or the model.", "auto", choices=SCHEMAS
    )
    overlap: int | None = _option(_TASK, "Read long texts in windows that share this many tokens.")
    max_answer_tokens: int | None = _option(_TASK, "The longest answer span, in tokens.", least=1)
    no_answer_threshold: float | None = _option(
        _TASK, "Abstain if the null score beats the best span by more than this.", least=-math.inf
    )
    prefix: str | None = _option(_TASK, 'Prepended to each seq2seq input, as in "summarize: ".')
    beams: int | None = _option(_TASK, "The beam width; 1 is greedy decoding.", least=1)
    max_new_tokens: int | None = _option(_TASK, "The most tokens to generate.", least=1)
    dimensions: tuple[int, ...] = _option(
        _SEARCH, "Cut vectors to this width; train them for several.", (), least=1, metavar="A,B"
    )


@dataclass(frozen=True, kw_only=True)
class LoadOptions(TaskOptions, ModelOptions):
    """Options for loading a trained model."""


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(LoadOptions):
    """Options for loading a model to predict with."""

    top_k: int | None = _option(
        _ANSWERS, "Also give the K likeliest classes.", least=1, metavar="K"
    )
    min_score: float | None = _option(_ANSWERS, "Give a null label below this score.", most=1)
    min_accuracy: float | None = _option(
        _ANSWERS, "Answer only where validation showed this accuracy.", above=0, below=1
    )
    off_topic: bool = _option(_ANSWERS, "Mark texts that are unlike the training texts.", False)


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(TableOptions, LoadOptions, WorkerOptions):
    """Options that `predict` and `evaluate` share."""


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(ScoringOptions):
    corpus: str | None = _option(_SEARCH, "The passages to search.", metavar="FILE")
    corpus_text: str | None = _option(
        _SEARCH, "The column of --corpus, or several to join: title,text."
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(CorpusOptions, AnswerOptions):
    keep: tuple[str, ...] = _option(_DATA, "Copy this column into the output. Repeatable.", ())
    prompt: str | None = _option(_SEARCH, "The model's prompt to embed with, such as query.")
    top_k: int | None = _option(
        _ANSWERS,
        "Also give the K likeliest classes. In a search, the hits: 10.",
        least=1,
        metavar="K",
    )
    rerank: str | None = _option(_SEARCH, "Reorder the hits with this model.", metavar="MODEL")


@dataclass(frozen=True, kw_only=True)
class LabelOptions(TableOptions):
    label: str | None = _option(_DATA, "The label column, or several separated by commas.")
    label_map: tuple[str, ...] = _option(
        _DATA, "OLD=NEW: rename a label of the data. Repeatable.", ()
    )
    classes: str | None = _option(_DATA, "The names of numbered labels, in order.", metavar="FILE")
    decimal: Literal["point", "comma"] | None = _option(_FILES, "The decimal separator.")
    skip_bad_rows: bool = _option(_FILES, "Skip malformed rows, and count them.", False)


@dataclass(frozen=True, kw_only=True)
class CorrectedOptions(LabelOptions):
    corrections: tuple[str, ...] = _option(
        _DATA, "Apply this edited file from review. Repeatable.", (), metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(CorrectedOptions):
    task: str = _option(_DATA, "auto infers it from the data.", "auto", choices=SCHEMAS)


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(ConvertOptions, ModelOptions):
    count: int | None = _option(
        _DATA, "How many rows; by default the doubtful, up to 1,000.", least=1, below=1_000_001
    )
    model: str | None = _option(
        _MODEL, "A model that has not seen these labels; by default, the one train starts from."
    )
    overwrite: bool = _option(_RUN, "Replace the file that --out names.", False)


@dataclass(frozen=True, kw_only=True)
class SuggestOptions(TableOptions, ModelOptions):
    count: int = _option(_DATA, "The number of rows to pick.", 100, least=1, below=10_001)
    exclude: tuple[str, ...] = _option(
        _DATA, "Pick no text that is in this data. Repeatable.", (), metavar="FILE"
    )
    skip_bad_rows: bool = _option(_FILES, "Skip malformed rows, and count them.", False)
    overwrite: bool = _option(_RUN, "Replace the file that --out names.", False)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(LabelOptions, CorpusOptions):
    against: str | None = _option(
        _MODEL, "Also score this model, and test the difference.", metavar="OTHER"
    )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    int8: bool = _option(_MODEL, "Quantise: smaller, faster and a little less accurate.", False)
    task: str = _option(
        _MODEL,
        "For a checkpoint that does not say: multilabel, embed or rank.",
        "auto",
        choices=SCHEMAS,
    )
    allow_pickle: bool = _option(_MODEL, _PICKLE_HELP, False)
    overwrite: bool = _option(_RUN, "Replace the export that is in --out.", False)


@dataclass(frozen=True, kw_only=True)
class ServeOptions(AnswerOptions):
    host: str = _option(_SERVER, "Any but loopback needs an API key, or --no-auth.", "127.0.0.1")
    port: int = _option(_SERVER, "0 picks a free one.", 8000, below=1 << 16)
    api_key_file: str | None = _option(
        _SERVER, "Read the API key from here, not from SNUGFIT_API_KEY.", metavar="FILE"
    )
    no_auth: bool = _option(_SERVER, "Answer anyone who can reach --host.", False)
    max_body_bytes: int = _option(_SERVER, "A larger request gets 413.", 2_000_000, least=1)
    max_inputs: int = _option(_SERVER, "A request with more gets 422.", 32, least=1)
    max_request_tokens: int = _option(_SERVER, "A request with more gets 422.", 131_072, least=1)
    max_requests: int = _option(_SERVER, "With so many under way, others get 429.", 512, least=1)
    max_batch_tokens: int = _option(_SERVER, "Pack requests up to this size.", 16_384, least=1)


@dataclass(frozen=True, kw_only=True)
class LoopOptions(WorkerOptions):
    """Options of every command that trains."""

    tokenizer: str | None = _option(_MODEL, "Use this tokenizer instead of the model's own.")
    dropout: float | None = _option(_MODEL, "The rate of all dropout layers.", below=1)
    attention_dropout: float | None = _option(_MODEL, "The attention dropout rate.", below=1)

    epochs: float | None = _option(_TRAINING, "Passes over the data.")
    max_steps: int | None = _option(_TRAINING, "Train this many steps, unless --epochs ends first.")
    batch_size: int | None = _option(_TRAINING, "Rows per step, over all workers.", least=1)
    seed: int = _option(_TRAINING, "Seeds initialization, shuffling and dropout.", 0)

    lr: float | None = _option(_OPTIMIZER, "The peak learning rate.")
    warmup: float = _option(_OPTIMIZER, "Warm-up steps; below 1, a fraction of all steps.", 0.1)
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] = _option(
        _OPTIMIZER, "The learning-rate schedule; wsd is warmup-stable-decay.", "linear"
    )
    decay_power: float = _option(_OPTIMIZER, "The power of a polynomial schedule.", 0.5, above=0)
    decay_share: float = _option(
        _OPTIMIZER, "The fraction of steps in wsd's decay.", 0.2, above=0, below=1
    )
    weight_decay: float = _option(_OPTIMIZER, "Weight decay, except on biases and norms.", 0.01)
    adam_beta1: float = _option(_OPTIMIZER, "Adam's beta1: first-moment decay.", 0.9, below=1)
    adam_beta2: float = _option(_OPTIMIZER, "Adam's beta2: second-moment decay.", 0.999, below=1)
    adam_epsilon: float = _option(_OPTIMIZER, "Adam's epsilon, in the denominator.", 1e-8, above=0)
    max_grad_norm: float = _option(_OPTIMIZER, "The gradient clipping norm; 0 turns it off.", 1.0)

    eval_share: float | None = _option(_VALIDATION, "The fraction held out; 0 for none.", below=1)
    eval_every: int | None = _option(_VALIDATION, "Steps between validations.", least=1)

    checkpoint_every: int | None = _option(_RUN, "Also save a checkpoint every N steps.", least=1)
    checkpoint_minutes: float = _option(_RUN, "Minutes between checkpoints.", 5.0, above=0)
    activation_checkpointing: bool = _option(_RUN, "Recompute activations to save memory.", False)
    compile: bool = _option(_RUN, "Use CUDA graphs for large batches as well as small.", False)
    report: bool = _option(_RUN, "Write OUT/report.html, which quotes some of the rows.", True)
    tensorboard: bool = _option(_RUN, "Also log to OUT/tensorboard.", False)
    shard_optimizer: bool = _option(_WORKERS, "Shard the optimizer state across workers.", False)
    overwrite: bool = _option(_RUN, "Discard the run that is in --out.", False)


@dataclass(frozen=True, kw_only=True)
class TuneOptions(LoopOptions):
    """Fine-tuning options that `train` and `glue` share."""

    model: str | None = _option(
        _MODEL, "A hub name, a folder, or fast (the default), best or multilingual."
    )
    lora: int | None = _option(
        _MODEL, "Train LoRA adapters of this rank, then merge them.", least=1
    )
    freeze_layers: int | None = _option(
        _MODEL, "Freeze the embeddings and the first N layers; 0 freezes nothing.", metavar="N"
    )
    new_head: bool = _option(_MODEL, "Discard a fine-tuned model's head and labels.", False)
    epochs: float | None = _option(_TRAINING, "Passes over the data; 0 stops after the warm start.")
    warm_start: bool | None = _option(
        _TRAINING, "First fit the head on frozen features; the default for single texts."
    )
    class_weights: Literal["none", "balanced"] = _option(
        _TRAINING, "balanced weights the loss by inverse class frequency.", "none"
    )
    patience: int | None = _option(
        _VALIDATION, "Stop early after this many validations without improvement; 0 never does."
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions(CorrectedOptions, ScoringOptions, TuneOptions):
    model: str | None = _option(
        _MODEL, "auto (the default), fast, best, multilingual, a hub name or a folder."
    )
    budget: float | None = _option(
        _TRAINING, "Compare starts, and train the best that fits.", above=0, metavar="MINUTES"
    )
    teacher: str | None = _option(
        _MODEL, "Distil this trained model; --model is then the student.", metavar="MODEL"
    )
    keep_layers: int | None = _option(
        _MODEL, "Make the student from the teacher's first N layers.", least=1
    )
    metric: str | None = _option(_VALIDATION, "The metric that picks the best model.")
    hard_negatives: int | None = _option(_SEARCH, "Mine this many for each relevant passage.")


@dataclass(frozen=True, kw_only=True)
class GlueOptions(TuneOptions):
    tasks: tuple[str, ...] = _option(_DATA, "Such as cola,rte; by default, all that are found.", ())
    seeds: int = _option(_TRAINING, "Runs of each task, counting up from --seed.", 3, least=1)
    # Not an option here, since each task has a dev set.
    eval_share: None = field(default=None, init=False, metadata={"may_change_on_resume": True})


@dataclass(frozen=True, kw_only=True)
class FewshotOptions(LabelOptions, LoopOptions):
    labels: tuple[str, ...] = _option(
        _DATA, "A,B,C; or LABEL=WHAT IT MEANS, repeatable; or a file with one on each line.", ()
    )
    pool_rows: int | None = _option(_DATA, "Use at most this many unlabelled rows.", least=1)
    model: str | None = _option(
        _MODEL, "By default a sentence encoder for the language; or, with patterns, a masked LM."
    )
    cloze_model: str | None = _option(_MODEL, "The masked LM that auto also uses, or none.")
    nli_model: str | None = _option(_MODEL, "The inference model that auto also uses, or none.")
    student: str | None = _option(_MODEL, "With patterns, the student model, if not --model.")

    method: Literal["auto", "pet", "ipet", "adapet", "setfit"] = _option(
        _METHOD, "auto needs no pattern; given one, it means pet.", "auto"
    )
    budget: float = _option(
        _METHOD, "The time to fit the plan into.", 10.0, above=0, metavar="MINUTES"
    )
    preset: Literal["paper"] | None = _option(_METHOD, "The papers' settings, ignoring --budget.")
    adapt: int = _option(_METHOD, "Masked-LM steps on the pool, run first.", 0, metavar="STEPS")
    student_steps: int | None = _option(_METHOD, "The number of distillation steps.")
    student_lr: float | None = _option(_METHOD, "The peak learning rate of distillation.")
    temperature: float | None = _option(_METHOD, "The distillation temperature.", above=0)

    pattern: tuple[str, ...] = _option(
        _PATTERNS, 'Such as "{mask} News: {text}". Repeatable.', (), metavar="TEXT"
    )
    verbalizer: tuple[str, ...] = _option(
        _PATTERNS, "A label's words at the mask. Repeatable.", (), metavar="LABEL=WORDS"
    )
    builtin: str | None = _option(
        _PATTERNS, "The paper's patterns for ag-news, yahoo, yelp, mnli, rte and others."
    )
    find_words: int | None = _option(_PATTERNS, "Let PETAL find N words for each label.", least=1)
    repetitions: int | None = _option(_PATTERNS, "Models trained per pattern.", least=1)
    mlm_weight: float | None = _option(_PATTERNS, "The weight of the auxiliary MLM loss.", below=1)
    merge: Literal["weighted", "mean"] = _option(
        _PATTERNS, "How to ensemble patterns: by accuracy before training, or equally.", "weighted"
    )
    generations: int | None = _option(_PATTERNS, "iPET's generations, the first included.", least=2)
    growth: float = _option(_PATTERNS, "The growth factor of iPET's training sets.", 5.0, above=1)
    distill: bool = _option(_PATTERNS, "Distil a classifier, or keep the first pattern's LM.", True)

    warmup: float | None = _option(_OPTIMIZER, "Warm-up steps; below 1, a fraction of all steps.")  # type: ignore[assignment]
    # Not an option here, since a few rows are too few for model selection.
    eval_every: None = field(default=None, init=False, metadata={"may_change_on_resume": True})


@dataclass(frozen=True, kw_only=True)
class TextOptions(ColumnOptions):
    """Options for turning raw text into a token store."""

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
    ] = _option(_DATA, "The files' format; auto detects it for each.", "auto")
    deduplicate: bool | None = _option(_DATA, "Keep only the first of identical documents.")
    tokenizer: str | None = _option(_TOKENIZER, "Use the tokenizer of this model or token store.")
    vocab_size: int | None = _option(_TOKENIZER, "Train a tokenizer of this size.", least=16)
    tokenizer_type: Literal["wordpiece", "bpe", "unigram"] | None = _option(
        _TOKENIZER, "The kind to train; by default, wordpiece."
    )
    lowercase: bool | None = _option(_TOKENIZER, "Lower-case the text; the default for wordpiece.")


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(TextOptions):
    workers: int | None = _option(_RUN, _WORKERS_HELP, least=1)
    ray_address: str | None = _option(_RUN, _RAY_HELP, metavar="HOST:PORT")
    overwrite: bool = _option(_RUN, "Discard the store that is in --out.", False)


@dataclass(frozen=True, kw_only=True)
class MaskOptions(Options):
    mask_rate: float = _option(_OBJECTIVE, "The fraction of tokens masked.", 0.15, above=0, below=1)
    whole_word: bool = _option(_OBJECTIVE, "Mask all of a word's tokens or none.", False)


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TextOptions, MaskOptions, LoopOptions):
    model: str | None = _option(_MODEL, "The model to keep pre-training: a hub name or a folder.")
    arch: Literal["bert", "roberta", "modernbert", "t5"] | None = _option(
        _MODEL, "Train a model of this architecture from scratch."
    )
    size: Literal["tiny", "mini", "small", "base", "large"] | None = _option(
        _MODEL, "The size of a new model."
    )
    max_length: int | None = _option(_TRAINING, "The sequence length; by default, 128.", least=1)
    objective: Literal["mlm", "mlm+nsp", "mlm+sop", "span"] | None = _option(
        _OBJECTIVE, "The objective; by default, span corruption for T5 and mlm for the others."
    )
    span_length: float = _option(_OBJECTIVE, "The mean length of T5's spans.", 3.0, least=1)
    phase: tuple[str, ...] = _option(
        _TRAINING, "LENGTH:STEPS, optionally with ,batch-size=N ,lr=X ,warmup=X. Repeatable.", ()
    )
    budget: float | None = _option(
        _TRAINING, "Fit the steps and the decay into this time.", above=0, metavar="MINUTES"
    )
    preset: Literal["paper"] | None = _option(
        _TRAINING, "Start a new model with stock weights, dropout and AdamW, not the tuned ones."
    )
    optimizer: Literal["adamw", "lamb", "muon"] = _option(
        _OPTIMIZER,
        "A new model takes muon unless told otherwise; lamb is for huge batches.",
        "adamw",
    )
    weight_decay: float | None = _option(  # type: ignore[assignment]
        _OPTIMIZER, "Weight decay, except on biases and norms; a new model takes 0.1 or more.", 0.01
    )
    lamb_variant: Literal["nvidia", "deepspeed"] = _option(
        _OPTIMIZER, "The implementation of LAMB to match.", "nvidia"
    )


@dataclass(frozen=True, kw_only=True)
class ShardsOptions(MaskOptions):
    format: Literal["hdf5", "lddl"] = _option(_DATA, "NVIDIA's HDF5, or LDDL's Parquet.", "hdf5")
    max_length: tuple[int, ...] = _option(
        _DATA, "A sequence length, once for each folder.", (128, 512), least=8, below=1 << 16
    )
    shards: int | None = _option(_DATA, "Training files for each length, or each bin.", least=1)
    bin_size: int = _option(_DATA, "The width of LDDL's length bins, in tokens.", 64, least=1)
    eval_share: float = _option(_DATA, "The fraction of documents for test files.", 0.0, below=1)
    dupe_factor: int = _option(_OBJECTIVE, "Passes over the text, with new pairs.", 5, least=1)
    short_share: float = _option(
        _OBJECTIVE, "The fraction of documents cut into shorter pairs.", 0.1, below=1
    )
    seed: int = _option(_OBJECTIVE, "Seeds the pairs, their order and their masks.", 12345)
    workers: int | None = _option(_RUN, _WORKERS_HELP, least=1)
    overwrite: bool = _option(_RUN, "Discard the shards that are in --out.", False)
