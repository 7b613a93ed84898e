# Written by docs/generate.py.

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from snugfit.core.errors import UserError
from snugfit.data.files.finding import Data
from snugfit.jobs.api.predict import Predictor
from snugfit.jobs.parsing import PathLike
from snugfit.jobs.results import (
    CheckResult,
    EvaluateResult,
    ExportResult,
    FinetuneResult,
    GlueResult,
    PrepareResult,
    ReviewResult,
    ShardsResult,
    SuggestResult,
    TrainResult,
)
from snugfit.launch.launcher import OnLog

__all__ = [
    "CheckResult",
    "EvaluateResult",
    "ExportResult",
    "FinetuneResult",
    "GlueResult",
    "Predictor",
    "PrepareResult",
    "ReviewResult",
    "ShardsResult",
    "SuggestResult",
    "TrainResult",
    "UserError",
    "check",
    "evaluate",
    "export",
    "fewshot",
    "glue",
    "load",
    "predict",
    "prepare",
    "pretrain",
    "read_table",
    "review",
    "serve",
    "shards",
    "suggest",
    "train",
]
__version__: str

def check(
    data: Data,
    *,
    eval: Data | None = None,
    unlabeled: Data | None = None,
    config: PathLike | None = None,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    label: str | int | None = None,
    label_map: str | Sequence[str] | Mapping[Any, Any] | None = (),
    classes: PathLike | None = None,
    corrections: PathLike | Sequence[PathLike] | None = (),
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    tokenizer: PathLike | None = None,
    dropout: float | None = None,
    attention_dropout: float | None = None,
    model: PathLike | None = None,
    lora: int | None = None,
    freeze_layers: int | None = None,
    new_head: bool | None = False,
    teacher: PathLike | None = None,
    keep_layers: int | None = None,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    seed: int | None = 0,
    warm_start: bool | None = None,
    class_weights: Literal["none", "balanced"] | None = "none",
    budget: float | None = None,
    lr: float | None = None,
    warmup: float | None = 0.1,
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] | None = "linear",
    decay_power: float | None = 0.5,
    decay_share: float | None = 0.2,
    weight_decay: float | None = 0.01,
    adam_beta1: float | None = 0.9,
    adam_beta2: float | None = 0.999,
    adam_epsilon: float | None = 1e-08,
    max_grad_norm: float | None = 1.0,
    eval_share: float | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    metric: str | None = None,
    overlap: int | None = None,
    max_answer_tokens: int | None = None,
    no_answer_threshold: float | None = None,
    prefix: str | None = None,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    dimensions: int | Sequence[int] | None = (),
    hard_negatives: int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    skip_bad_rows: bool | None = False,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    checkpoint_every: int | None = None,
    checkpoint_minutes: float | None = 5.0,
    activation_checkpointing: bool | None = False,
    compile: bool | None = False,
    report: bool | None = True,
    tensorboard: bool | None = False,
    overwrite: bool | None = False,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
    shard_optimizer: bool | None = False,
) -> CheckResult:
    """Read data as `train` would, and say what was understood and what is wrong with it.

    The arguments are those of `train`, without `out`.

    Raises:
        UserError: For whatever would stop `train` before its first step.

    Keyword Args:
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data or the model.
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        label (str | int | None = None): The label column, or several separated by commas.
        label_map (str | Sequence[str] | Mapping[Any, Any] | None = ()): OLD=NEW: rename a label
            of the data. Repeatable.
        classes (PathLike | None = None): The names of numbered labels, in order.
        corrections (PathLike | Sequence[PathLike] | None = ()): Apply this edited file from
            review. Repeatable.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        tokenizer (PathLike | None = None): Use this tokenizer instead of the model's own.
        dropout (float | None = None): The rate of all dropout layers.
        attention_dropout (float | None = None): The attention dropout rate.
        model (PathLike | None = None): auto (the default), fast, best, multilingual, a hub name
            or a folder.
        lora (int | None = None): Train LoRA adapters of this rank, then merge them.
        freeze_layers (int | None = None): Freeze the embeddings and the first N layers; 0
            freezes nothing.
        new_head (bool | None = False): Discard a fine-tuned model's head and labels.
        teacher (PathLike | None = None): Distil this trained model; --model is then the
            student.
        keep_layers (int | None = None): Make the student from the teacher's first N layers.
        epochs (float | None = None): Passes over the data; 0 stops after the warm start.
        max_steps (int | None = None): Train this many steps, unless --epochs ends first.
        batch_size (int | None = None): Rows per step, over all workers.
        seed (int | None = 0): Seeds initialization, shuffling and dropout.
        warm_start (bool | None = None): First fit the head on frozen features; the default for
            single texts.
        class_weights (Literal['none', 'balanced'] | None = 'none'): balanced weights the loss
            by inverse class frequency.
        budget (float | None = None): Compare starts, and train the best that fits.
        lr (float | None = None): The peak learning rate.
        warmup (float | None = 0.1): Warm-up steps; below 1, a fraction of all steps.
        schedule (Literal['linear', 'polynomial', 'cosine', 'wsd', 'constant'] | None =
            'linear'): The learning-rate schedule; wsd is warmup-stable-decay.
        decay_power (float | None = 0.5): The power of a polynomial schedule.
        decay_share (float | None = 0.2): The fraction of steps in wsd's decay.
        weight_decay (float | None = 0.01): Weight decay, except on biases and norms.
        adam_beta1 (float | None = 0.9): Adam's beta1: first-moment decay.
        adam_beta2 (float | None = 0.999): Adam's beta2: second-moment decay.
        adam_epsilon (float | None = 1e-08): Adam's epsilon, in the denominator.
        max_grad_norm (float | None = 1.0): The gradient clipping norm; 0 turns it off.
        eval_share (float | None = None): The fraction held out; 0 for none.
        eval_every (int | None = None): Steps between validations.
        patience (int | None = None): Stop early after this many validations without
            improvement; 0 never does.
        metric (str | None = None): The metric that picks the best model.
        overlap (int | None = None): Read long texts in windows that share this many tokens.
        max_answer_tokens (int | None = None): The longest answer span, in tokens.
        no_answer_threshold (float | None = None): Abstain if the null score beats the best span
            by more than this.
        prefix (str | None = None): Prepended to each seq2seq input, as in "summarize: ".
        beams (int | None = None): The beam width; 1 is greedy decoding.
        max_new_tokens (int | None = None): The most tokens to generate.
        dimensions (int | Sequence[int] | None = ()): Cut vectors to this width; train them for
            several.
        hard_negatives (int | None = None): Mine this many for each relevant passage.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        decimal (Literal['point', 'comma'] | None = None): The decimal separator.
        skip_bad_rows (bool | None = False): Skip malformed rows, and count them.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        checkpoint_every (int | None = None): Also save a checkpoint every N steps.
        checkpoint_minutes (float | None = 5.0): Minutes between checkpoints.
        activation_checkpointing (bool | None = False): Recompute activations to save memory.
        compile (bool | None = False): Use CUDA graphs for large batches as well as small.
        report (bool | None = True): Write OUT/report.html, which quotes some of the rows.
        tensorboard (bool | None = False): Also log to OUT/tensorboard.
        overwrite (bool | None = False): Discard the run that is in --out.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
        shard_optimizer (bool | None = False): Shard the optimizer state across workers.
    """

def evaluate(
    model: PathLike,
    data: Data,
    *,
    report: PathLike | None = None,
    config: PathLike | None = None,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    label: str | int | None = None,
    label_map: str | Sequence[str] | Mapping[Any, Any] | None = (),
    classes: PathLike | None = None,
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    against: PathLike | None = None,
    overlap: int | None = None,
    max_answer_tokens: int | None = None,
    no_answer_threshold: float | None = None,
    prefix: str | None = None,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    dimensions: int | Sequence[int] | None = (),
    corpus: Data | None = None,
    corpus_text: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    skip_bad_rows: bool | None = False,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
) -> EvaluateResult:
    """Score a fine-tuned model on labelled data, or a `pretrain` run on text.

    The main metric gets a 95% interval. `against` compares it with another model's.

    Args:
        model: A run's folder, or the folder or hub name of any stock fine-tuned model.
        data: As for `train`; of a folder or a named data set, the dev part. For a pre-trained
            model, as for `prepare`, or a token store.
        report: An .html file to write, as a run's own report is.
        options: The flags of `snugfit evaluate`.

    Keyword Args:
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data or the model.
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        label (str | int | None = None): The label column, or several separated by commas.
        label_map (str | Sequence[str] | Mapping[Any, Any] | None = ()): OLD=NEW: rename a label
            of the data. Repeatable.
        classes (PathLike | None = None): The names of numbered labels, in order.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        against (PathLike | None = None): Also score this model, and test the difference.
        overlap (int | None = None): Read long texts in windows that share this many tokens.
        max_answer_tokens (int | None = None): The longest answer span, in tokens.
        no_answer_threshold (float | None = None): Abstain if the null score beats the best span
            by more than this.
        prefix (str | None = None): Prepended to each seq2seq input, as in "summarize: ".
        beams (int | None = None): The beam width; 1 is greedy decoding.
        max_new_tokens (int | None = None): The most tokens to generate.
        dimensions (int | Sequence[int] | None = ()): Cut vectors to this width; train them for
            several.
        corpus (Data | None = None): The passages to search.
        corpus_text (str | None = None): The column of --corpus, or several to join: title,text.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        decimal (Literal['point', 'comma'] | None = None): The decimal separator.
        skip_bad_rows (bool | None = False): Skip malformed rows, and count them.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
    """

def export(
    model: PathLike,
    out: PathLike,
    *,
    eval: Data | None = None,
    config: PathLike | None = None,
    int8: bool | None = False,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    allow_pickle: bool | None = False,
    overwrite: bool | None = False,
) -> ExportResult:
    """Write a fine-tuned model as ONNX, and check it against the model.

    `load`, `predict` and `evaluate` take the result, and then need neither torch nor transformers.

    Args:
        model: A run's folder, or the folder or hub name of any stock fine-tuned model.
        eval: Labelled data to score both the model and the export on.
        options: The flags of `snugfit export`, such as `int8=True`.

    Keyword Args:
        int8 (bool | None = False): Quantise: smaller, faster and a little less accurate.
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): For a checkpoint that does not say: multilabel,
            embed or rank.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        overwrite (bool | None = False): Replace the export that is in --out.
    """

def fewshot(
    data: Data | None,
    out: PathLike,
    *,
    unlabeled: Data | None = None,
    eval: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    label: str | int | None = None,
    label_map: str | Sequence[str] | Mapping[Any, Any] | None = (),
    classes: PathLike | None = None,
    labels: str | Sequence[str] | Mapping[Any, Any] | None = (),
    pool_rows: int | None = None,
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    tokenizer: PathLike | None = None,
    dropout: float | None = None,
    attention_dropout: float | None = None,
    model: PathLike | None = None,
    cloze_model: PathLike | None = None,
    nli_model: PathLike | None = None,
    student: PathLike | None = None,
    method: Literal["auto", "pet", "ipet", "adapet", "setfit"] | None = "auto",
    budget: float | None = 10.0,
    preset: Literal["paper"] | None = None,
    adapt: int | None = 0,
    student_steps: int | None = None,
    student_lr: float | None = None,
    temperature: float | None = None,
    pattern: str | Sequence[str] | None = (),
    verbalizer: str | Sequence[str] | Mapping[Any, Any] | None = (),
    builtin: str | None = None,
    find_words: int | None = None,
    repetitions: int | None = None,
    mlm_weight: float | None = None,
    merge: Literal["weighted", "mean"] | None = "weighted",
    generations: int | None = None,
    growth: float | None = 5.0,
    distill: bool | None = True,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    seed: int | None = 0,
    lr: float | None = None,
    warmup: float | None = None,
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] | None = "linear",
    decay_power: float | None = 0.5,
    decay_share: float | None = 0.2,
    weight_decay: float | None = 0.01,
    adam_beta1: float | None = 0.9,
    adam_beta2: float | None = 0.999,
    adam_epsilon: float | None = 1e-08,
    max_grad_norm: float | None = 1.0,
    eval_share: float | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    skip_bad_rows: bool | None = False,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    checkpoint_every: int | None = None,
    checkpoint_minutes: float | None = 5.0,
    activation_checkpointing: bool | None = False,
    compile: bool | None = False,
    report: bool | None = True,
    tensorboard: bool | None = False,
    overwrite: bool | None = False,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
    shard_optimizer: bool | None = False,
) -> TrainResult:
    """Make a classifier from a few labelled rows, and save a stock Hugging Face model in `out`.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: The labelled rows, in any form that `train` takes; or None, given `labels`.
        unlabeled: The pool, in any of those forms, as a text on each line, or as a token store.
        eval: Rows to score the final model on. They decide nothing.
        config: A TOML file of options.
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit fewshot`, such as `budget=2` or `labels=["sport", "art"]`.

    Raises:
        UserError: For anything that the caller can put right.

    Keyword Args:
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        label (str | int | None = None): The label column, or several separated by commas.
        label_map (str | Sequence[str] | Mapping[Any, Any] | None = ()): OLD=NEW: rename a label
            of the data. Repeatable.
        classes (PathLike | None = None): The names of numbered labels, in order.
        labels (str | Sequence[str] | Mapping[Any, Any] | None = ()): A,B,C; or LABEL=WHAT IT
            MEANS, repeatable; or a file with one on each line.
        pool_rows (int | None = None): Use at most this many unlabelled rows.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        tokenizer (PathLike | None = None): Use this tokenizer instead of the model's own.
        dropout (float | None = None): The rate of all dropout layers.
        attention_dropout (float | None = None): The attention dropout rate.
        model (PathLike | None = None): By default a sentence encoder for the language; or, with
            patterns, a masked LM.
        cloze_model (PathLike | None = None): The masked LM that auto also uses, or none.
        nli_model (PathLike | None = None): The inference model that auto also uses, or none.
        student (PathLike | None = None): With patterns, the student model, if not --model.
        method (Literal['auto', 'pet', 'ipet', 'adapet', 'setfit'] | None = 'auto'): auto needs
            no pattern; given one, it means pet.
        budget (float | None = 10.0): The time to fit the plan into.
        preset (Literal['paper'] | None = None): The papers' settings, ignoring --budget.
        adapt (int | None = 0): Masked-LM steps on the pool, run first.
        student_steps (int | None = None): The number of distillation steps.
        student_lr (float | None = None): The peak learning rate of distillation.
        temperature (float | None = None): The distillation temperature.
        pattern (str | Sequence[str] | None = ()): Such as "{mask} News: {text}". Repeatable.
        verbalizer (str | Sequence[str] | Mapping[Any, Any] | None = ()): A label's words at the
            mask. Repeatable.
        builtin (str | None = None): The paper's patterns for ag-news, yahoo, yelp, mnli, rte
            and others.
        find_words (int | None = None): Let PETAL find N words for each label.
        repetitions (int | None = None): Models trained per pattern.
        mlm_weight (float | None = None): The weight of the auxiliary MLM loss.
        merge (Literal['weighted', 'mean'] | None = 'weighted'): How to ensemble patterns: by
            accuracy before training, or equally.
        generations (int | None = None): iPET's generations, the first included.
        growth (float | None = 5.0): The growth factor of iPET's training sets.
        distill (bool | None = True): Distil a classifier, or keep the first pattern's LM.
        epochs (float | None = None): Passes over the data.
        max_steps (int | None = None): Train this many steps, unless --epochs ends first.
        batch_size (int | None = None): Rows per step, over all workers.
        seed (int | None = 0): Seeds initialization, shuffling and dropout.
        lr (float | None = None): The peak learning rate.
        warmup (float | None = None): Warm-up steps; below 1, a fraction of all steps.
        schedule (Literal['linear', 'polynomial', 'cosine', 'wsd', 'constant'] | None =
            'linear'): The learning-rate schedule; wsd is warmup-stable-decay.
        decay_power (float | None = 0.5): The power of a polynomial schedule.
        decay_share (float | None = 0.2): The fraction of steps in wsd's decay.
        weight_decay (float | None = 0.01): Weight decay, except on biases and norms.
        adam_beta1 (float | None = 0.9): Adam's beta1: first-moment decay.
        adam_beta2 (float | None = 0.999): Adam's beta2: second-moment decay.
        adam_epsilon (float | None = 1e-08): Adam's epsilon, in the denominator.
        max_grad_norm (float | None = 1.0): The gradient clipping norm; 0 turns it off.
        eval_share (float | None = None): The fraction held out; 0 for none.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        decimal (Literal['point', 'comma'] | None = None): The decimal separator.
        skip_bad_rows (bool | None = False): Skip malformed rows, and count them.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        checkpoint_every (int | None = None): Also save a checkpoint every N steps.
        checkpoint_minutes (float | None = 5.0): Minutes between checkpoints.
        activation_checkpointing (bool | None = False): Recompute activations to save memory.
        compile (bool | None = False): Use CUDA graphs for large batches as well as small.
        report (bool | None = True): Write OUT/report.html, which quotes some of the rows.
        tensorboard (bool | None = False): Also log to OUT/tensorboard.
        overwrite (bool | None = False): Discard the run that is in --out.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
        shard_optimizer (bool | None = False): Shard the optimizer state across workers.
    """

def glue(
    data: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    tasks: str | Sequence[str] | None = (),
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    tokenizer: PathLike | None = None,
    dropout: float | None = None,
    attention_dropout: float | None = None,
    model: PathLike | None = None,
    lora: int | None = None,
    freeze_layers: int | None = None,
    new_head: bool | None = False,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    seed: int | None = 0,
    warm_start: bool | None = None,
    class_weights: Literal["none", "balanced"] | None = "none",
    seeds: int | None = 3,
    lr: float | None = None,
    warmup: float | None = 0.1,
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] | None = "linear",
    decay_power: float | None = 0.5,
    decay_share: float | None = 0.2,
    weight_decay: float | None = 0.01,
    adam_beta1: float | None = 0.9,
    adam_beta2: float | None = 0.999,
    adam_epsilon: float | None = 1e-08,
    max_grad_norm: float | None = 1.0,
    eval_every: int | None = None,
    patience: int | None = None,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    checkpoint_every: int | None = None,
    checkpoint_minutes: float | None = 5.0,
    activation_checkpointing: bool | None = False,
    compile: bool | None = False,
    report: bool | None = True,
    tensorboard: bool | None = False,
    overwrite: bool | None = False,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
    shard_optimizer: bool | None = False,
) -> GlueResult:
    """Train and score GLUE tasks, and write results.md and submission.zip in `out`.

    The same call resumes. A later one may add tasks or seeds.

    Args:
        data: The folder that holds CoLA, MRPC and so on, or one of those. "glue" downloads them.
        on_log: As for `train`, for each run in turn.
        options: The flags of `snugfit glue`, such as `tasks=["cola", "rte"]` or `seeds=5`.

    Keyword Args:
        tasks (str | Sequence[str] | None = ()): Such as cola,rte; by default, all that are
            found.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        tokenizer (PathLike | None = None): Use this tokenizer instead of the model's own.
        dropout (float | None = None): The rate of all dropout layers.
        attention_dropout (float | None = None): The attention dropout rate.
        model (PathLike | None = None): A hub name, a folder, or fast (the default), best or
            multilingual.
        lora (int | None = None): Train LoRA adapters of this rank, then merge them.
        freeze_layers (int | None = None): Freeze the embeddings and the first N layers; 0
            freezes nothing.
        new_head (bool | None = False): Discard a fine-tuned model's head and labels.
        epochs (float | None = None): Passes over the data; 0 stops after the warm start.
        max_steps (int | None = None): Train this many steps, unless --epochs ends first.
        batch_size (int | None = None): Rows per step, over all workers.
        seed (int | None = 0): Seeds initialization, shuffling and dropout.
        warm_start (bool | None = None): First fit the head on frozen features; the default for
            single texts.
        class_weights (Literal['none', 'balanced'] | None = 'none'): balanced weights the loss
            by inverse class frequency.
        seeds (int | None = 3): Runs of each task, counting up from --seed.
        lr (float | None = None): The peak learning rate.
        warmup (float | None = 0.1): Warm-up steps; below 1, a fraction of all steps.
        schedule (Literal['linear', 'polynomial', 'cosine', 'wsd', 'constant'] | None =
            'linear'): The learning-rate schedule; wsd is warmup-stable-decay.
        decay_power (float | None = 0.5): The power of a polynomial schedule.
        decay_share (float | None = 0.2): The fraction of steps in wsd's decay.
        weight_decay (float | None = 0.01): Weight decay, except on biases and norms.
        adam_beta1 (float | None = 0.9): Adam's beta1: first-moment decay.
        adam_beta2 (float | None = 0.999): Adam's beta2: second-moment decay.
        adam_epsilon (float | None = 1e-08): Adam's epsilon, in the denominator.
        max_grad_norm (float | None = 1.0): The gradient clipping norm; 0 turns it off.
        eval_every (int | None = None): Steps between validations.
        patience (int | None = None): Stop early after this many validations without
            improvement; 0 never does.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        checkpoint_every (int | None = None): Also save a checkpoint every N steps.
        checkpoint_minutes (float | None = 5.0): Minutes between checkpoints.
        activation_checkpointing (bool | None = False): Recompute activations to save memory.
        compile (bool | None = False): Use CUDA graphs for large batches as well as small.
        report (bool | None = True): Write OUT/report.html, which quotes some of the rows.
        tensorboard (bool | None = False): Also log to OUT/tensorboard.
        overwrite (bool | None = False): Discard the run that is in --out.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
        shard_optimizer (bool | None = False): Shard the optimizer state across workers.
    """

def load(
    path: PathLike,
    *,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    top_k: int | None = None,
    min_score: float | None = None,
    min_accuracy: float | None = None,
    off_topic: bool | None = False,
    overlap: int | None = None,
    max_answer_tokens: int | None = None,
    no_answer_threshold: float | None = None,
    prefix: str | None = None,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    dimensions: int | Sequence[int] | None = (),
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
) -> Predictor:
    """Load a run's folder, or the folder or hub name of any stock fine-tuned model or masked LM.

    Args:
        options: The flags of `snugfit predict` that are not about its data, such as `device`,
            `min_accuracy` or `beams`.

    Keyword Args:
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data or the model.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        top_k (int | None = None): Also give the K likeliest classes.
        min_score (float | None = None): Give a null label below this score.
        min_accuracy (float | None = None): Answer only where validation showed this accuracy.
        off_topic (bool | None = False): Mark texts that are unlike the training texts.
        overlap (int | None = None): Read long texts in windows that share this many tokens.
        max_answer_tokens (int | None = None): The longest answer span, in tokens.
        no_answer_threshold (float | None = None): Abstain if the null score beats the best span
            by more than this.
        prefix (str | None = None): Prepended to each seq2seq input, as in "summarize: ".
        beams (int | None = None): The beam width; 1 is greedy decoding.
        max_new_tokens (int | None = None): The most tokens to generate.
        dimensions (int | Sequence[int] | None = ()): Cut vectors to this width; train them for
            several.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
    """

def predict(
    model: PathLike,
    data: Data,
    *,
    config: PathLike | None = None,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    keep: str | Sequence[str] | None = (),
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    top_k: int | None = None,
    min_score: float | None = None,
    min_accuracy: float | None = None,
    off_topic: bool | None = False,
    overlap: int | None = None,
    max_answer_tokens: int | None = None,
    no_answer_threshold: float | None = None,
    prefix: str | None = None,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    dimensions: int | Sequence[int] | None = (),
    corpus: Data | None = None,
    corpus_text: str | None = None,
    prompt: str | None = None,
    rerank: PathLike | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
) -> list[Any]:
    """Return a dict for each row of `data`, in order. For texts, or many calls, see `load`.

    Args:
        model: A run's folder, an export, or any stock fine-tuned model or masked LM.
        data: As for `train`. It needs no labels.
        options: The flags of `snugfit predict`, such as `keep="id"`.

    Keyword Args:
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data or the model.
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        keep (str | Sequence[str] | None = ()): Copy this column into the output. Repeatable.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        top_k (int | None = None): Also give the K likeliest classes. In a search, the hits: 10.
        min_score (float | None = None): Give a null label below this score.
        min_accuracy (float | None = None): Answer only where validation showed this accuracy.
        off_topic (bool | None = False): Mark texts that are unlike the training texts.
        overlap (int | None = None): Read long texts in windows that share this many tokens.
        max_answer_tokens (int | None = None): The longest answer span, in tokens.
        no_answer_threshold (float | None = None): Abstain if the null score beats the best span
            by more than this.
        prefix (str | None = None): Prepended to each seq2seq input, as in "summarize: ".
        beams (int | None = None): The beam width; 1 is greedy decoding.
        max_new_tokens (int | None = None): The most tokens to generate.
        dimensions (int | Sequence[int] | None = ()): Cut vectors to this width; train them for
            several.
        corpus (Data | None = None): The passages to search.
        corpus_text (str | None = None): The column of --corpus, or several to join: title,text.
        prompt (str | None = None): The model's prompt to embed with, such as query.
        rerank (PathLike | None = None): Reorder the hits with this model.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
    """

def prepare(
    data: Data,
    out: PathLike,
    *,
    config: PathLike | None = None,
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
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
    ]
    | None = "auto",
    deduplicate: bool | None = None,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    tokenizer_type: Literal["wordpiece", "bpe", "unigram"] | None = None,
    lowercase: bool | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    overwrite: bool | None = False,
) -> PrepareResult:
    """Tokenize raw text into the store `out`, for `pretrain` and `shards`.

    What the store already holds is kept and not done again, so the same call resumes after a stop,
    and a call with other files adds them.

    Args:
        data: A path, glob, folder or URL; a list of those; a list of dicts; a DataFrame; or a
            `datasets.Dataset`.
        config: A TOML file of options.
        options: The flags of `snugfit prepare`, such as `vocab_size=32000`.

    Raises:
        UserError: For anything that the caller can put right.

    Keyword Args:
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        format (Literal['auto', 'lines', 'paragraphs', 'sentences', 'book', 'jsonl', 'csv',
            'parquet', 'wikiextractor', 'mediawiki', 'wikitext'] | None = 'auto'): The files'
            format; auto detects it for each.
        deduplicate (bool | None = None): Keep only the first of identical documents.
        tokenizer (PathLike | None = None): Use the tokenizer of this model or token store.
        vocab_size (int | None = None): Train a tokenizer of this size.
        tokenizer_type (Literal['wordpiece', 'bpe', 'unigram'] | None = None): The kind to
            train; by default, wordpiece.
        lowercase (bool | None = None): Lower-case the text; the default for wordpiece.
        workers (int | None = None): The number of processes; by default, one for each core.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        overwrite (bool | None = False): Discard the store that is in --out.
    """

def pretrain(
    data: Data,
    out: PathLike,
    *,
    eval: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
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
    ]
    | None = "auto",
    deduplicate: bool | None = None,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    tokenizer_type: Literal["wordpiece", "bpe", "unigram"] | None = None,
    lowercase: bool | None = None,
    allow_pickle: bool | None = False,
    dropout: float | None = None,
    attention_dropout: float | None = None,
    model: PathLike | None = None,
    arch: Literal["bert", "roberta", "modernbert", "t5"] | None = None,
    size: Literal["tiny", "mini", "small", "base", "large"] | None = None,
    mask_rate: float | None = 0.15,
    whole_word: bool | None = False,
    objective: Literal["mlm", "mlm+nsp", "mlm+sop", "span"] | None = None,
    span_length: float | None = 3.0,
    max_length: int | None = None,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    seed: int | None = 0,
    phase: str | Sequence[str] | None = (),
    budget: float | None = None,
    preset: Literal["paper"] | None = None,
    lr: float | None = None,
    warmup: float | None = 0.1,
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] | None = "linear",
    decay_power: float | None = 0.5,
    decay_share: float | None = 0.2,
    weight_decay: float | None = 0.01,
    adam_beta1: float | None = 0.9,
    adam_beta2: float | None = 0.999,
    adam_epsilon: float | None = 1e-08,
    max_grad_norm: float | None = 1.0,
    optimizer: Literal["adamw", "lamb", "muon"] | None = "adamw",
    lamb_variant: Literal["nvidia", "deepspeed"] | None = "nvidia",
    eval_share: float | None = None,
    eval_every: int | None = None,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    checkpoint_every: int | None = None,
    checkpoint_minutes: float | None = 5.0,
    activation_checkpointing: bool | None = False,
    compile: bool | None = False,
    report: bool | None = True,
    tensorboard: bool | None = False,
    overwrite: bool | None = False,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
    shard_optimizer: bool | None = False,
) -> TrainResult:
    """Pre-train a model, and save it in `out` as a stock Hugging Face model.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: A token store; raw text in any form that `prepare` takes; or HDF5 or LDDL shards.
        eval: A store or raw text to validate on. Without it, part of `data` is held out.
        config: A TOML file of options, or the name of a recipe that comes with snugfit.
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit pretrain`. Either `model` or `arch` is needed.

    Raises:
        UserError: For anything that the caller can put right.

    Keyword Args:
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        format (Literal['auto', 'lines', 'paragraphs', 'sentences', 'book', 'jsonl', 'csv',
            'parquet', 'wikiextractor', 'mediawiki', 'wikitext'] | None = 'auto'): The files'
            format; auto detects it for each.
        deduplicate (bool | None = None): Keep only the first of identical documents.
        tokenizer (PathLike | None = None): Use the tokenizer of this model or token store.
        vocab_size (int | None = None): Train a tokenizer of this size.
        tokenizer_type (Literal['wordpiece', 'bpe', 'unigram'] | None = None): The kind to
            train; by default, wordpiece.
        lowercase (bool | None = None): Lower-case the text; the default for wordpiece.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        dropout (float | None = None): The rate of all dropout layers.
        attention_dropout (float | None = None): The attention dropout rate.
        model (PathLike | None = None): The model to keep pre-training: a hub name or a folder.
        arch (Literal['bert', 'roberta', 'modernbert', 't5'] | None = None): Train a model of
            this architecture from scratch.
        size (Literal['tiny', 'mini', 'small', 'base', 'large'] | None = None): The size of a
            new model.
        mask_rate (float | None = 0.15): The fraction of tokens masked.
        whole_word (bool | None = False): Mask all of a word's tokens or none.
        objective (Literal['mlm', 'mlm+nsp', 'mlm+sop', 'span'] | None = None): The objective;
            by default, span corruption for T5 and mlm for the others.
        span_length (float | None = 3.0): The mean length of T5's spans.
        max_length (int | None = None): The sequence length; by default, 128.
        epochs (float | None = None): Passes over the data.
        max_steps (int | None = None): Train this many steps, unless --epochs ends first.
        batch_size (int | None = None): Rows per step, over all workers.
        seed (int | None = 0): Seeds initialization, shuffling and dropout.
        phase (str | Sequence[str] | None = ()): LENGTH:STEPS, optionally with ,batch-size=N
            ,lr=X ,warmup=X. Repeatable.
        budget (float | None = None): Fit the steps and the decay into this time.
        preset (Literal['paper'] | None = None): Start a new model with stock weights, dropout
            and AdamW, not the tuned ones.
        lr (float | None = None): The peak learning rate.
        warmup (float | None = 0.1): Warm-up steps; below 1, a fraction of all steps.
        schedule (Literal['linear', 'polynomial', 'cosine', 'wsd', 'constant'] | None =
            'linear'): The learning-rate schedule; wsd is warmup-stable-decay.
        decay_power (float | None = 0.5): The power of a polynomial schedule.
        decay_share (float | None = 0.2): The fraction of steps in wsd's decay.
        weight_decay (float | None = 0.01): Weight decay, except on biases and norms; a new
            model takes 0.1 or more.
        adam_beta1 (float | None = 0.9): Adam's beta1: first-moment decay.
        adam_beta2 (float | None = 0.999): Adam's beta2: second-moment decay.
        adam_epsilon (float | None = 1e-08): Adam's epsilon, in the denominator.
        max_grad_norm (float | None = 1.0): The gradient clipping norm; 0 turns it off.
        optimizer (Literal['adamw', 'lamb', 'muon'] | None = 'adamw'): A new model takes muon
            unless told otherwise; lamb is for huge batches.
        lamb_variant (Literal['nvidia', 'deepspeed'] | None = 'nvidia'): The implementation of
            LAMB to match.
        eval_share (float | None = None): The fraction held out; 0 for none.
        eval_every (int | None = None): Steps between validations.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        checkpoint_every (int | None = None): Also save a checkpoint every N steps.
        checkpoint_minutes (float | None = 5.0): Minutes between checkpoints.
        activation_checkpointing (bool | None = False): Recompute activations to save memory.
        compile (bool | None = False): Use CUDA graphs for large batches as well as small.
        report (bool | None = True): Write OUT/report.html, which quotes some of the rows.
        tensorboard (bool | None = False): Also log to OUT/tensorboard.
        overwrite (bool | None = False): Discard the run that is in --out.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
        shard_optimizer (bool | None = False): Shard the optimizer state across workers.
    """

def read_table(path: Data, header: bool | None = None) -> Iterator[dict[str, Any]]:
    """Yield each row of a file as a dict, its cells unchanged: for CoNLL, a sentence's lists.

    `header` says whether the first line holds column names; None decides from the data.
    Columns without a name are called "1", "2" and so on.
    """

def review(
    data: Data,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    label: str | int | None = None,
    label_map: str | Sequence[str] | Mapping[Any, Any] | None = (),
    classes: PathLike | None = None,
    corrections: PathLike | Sequence[PathLike] | None = (),
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    count: int | None = None,
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    model: PathLike | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    skip_bad_rows: bool | None = False,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    overwrite: bool | None = False,
) -> ReviewResult:
    """Find the labels that are likely wrong, by predicting each row from all the others.

    Args:
        data: As for `train`, with classes, several labels or tags. It is never changed.
        out: Also write the rows to this .csv, .xlsx or .jsonl file. Edit its labels, and give it
            to `train` as `corrections`.
        options: The flags of `snugfit review`, such as `count=200`.

    Keyword Args:
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        label (str | int | None = None): The label column, or several separated by commas.
        label_map (str | Sequence[str] | Mapping[Any, Any] | None = ()): OLD=NEW: rename a label
            of the data. Repeatable.
        classes (PathLike | None = None): The names of numbered labels, in order.
        corrections (PathLike | Sequence[PathLike] | None = ()): Apply this edited file from
            review. Repeatable.
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data.
        count (int | None = None): How many rows; by default the doubtful, up to 1,000.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        model (PathLike | None = None): A model that has not seen these labels; by default, the
            one train starts from.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        decimal (Literal['point', 'comma'] | None = None): The decimal separator.
        skip_bad_rows (bool | None = False): Skip malformed rows, and count them.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        overwrite (bool | None = False): Replace the file that --out names.
    """

def serve(
    model: PathLike,
    *,
    config: PathLike | None = None,
    on_ready: Callable[[str], None] | None = None,
    host: str | None = "127.0.0.1",
    port: int | None = 8000,
    api_key_file: PathLike | None = None,
    no_auth: bool | None = False,
    max_body_bytes: int | None = 2000000,
    max_inputs: int | None = 32,
    max_request_tokens: int | None = 131072,
    max_requests: int | None = 512,
    max_batch_tokens: int | None = 16384,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    top_k: int | None = None,
    min_score: float | None = None,
    min_accuracy: float | None = None,
    off_topic: bool | None = False,
    overlap: int | None = None,
    max_answer_tokens: int | None = None,
    no_answer_threshold: float | None = None,
    prefix: str | None = None,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    dimensions: int | Sequence[int] | None = (),
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
) -> None:
    """Serve a model over HTTP, until SIGTERM or Ctrl-C. docs/serving.md lists the routes.

    Args:
        model: A run's folder, an export, or any stock fine-tuned model or masked LM.
        on_ready: Gets the server's URL, once it takes requests.
        options: The flags of `snugfit serve`, such as `port=8000`.

    Keyword Args:
        host (str | None = '127.0.0.1'): Any but loopback needs an API key, or --no-auth.
        port (int | None = 8000): 0 picks a free one.
        api_key_file (PathLike | None = None): Read the API key from here, not from
            SNUGFIT_API_KEY.
        no_auth (bool | None = False): Answer anyone who can reach --host.
        max_body_bytes (int | None = 2000000): A larger request gets 413.
        max_inputs (int | None = 32): A request with more gets 422.
        max_request_tokens (int | None = 131072): A request with more gets 422.
        max_requests (int | None = 512): With so many under way, others get 429.
        max_batch_tokens (int | None = 16384): Pack requests up to this size.
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data or the model.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        top_k (int | None = None): Also give the K likeliest classes.
        min_score (float | None = None): Give a null label below this score.
        min_accuracy (float | None = None): Answer only where validation showed this accuracy.
        off_topic (bool | None = False): Mark texts that are unlike the training texts.
        overlap (int | None = None): Read long texts in windows that share this many tokens.
        max_answer_tokens (int | None = None): The longest answer span, in tokens.
        no_answer_threshold (float | None = None): Abstain if the null score beats the best span
            by more than this.
        prefix (str | None = None): Prepended to each seq2seq input, as in "summarize: ".
        beams (int | None = None): The beam width; 1 is greedy decoding.
        max_new_tokens (int | None = None): The most tokens to generate.
        dimensions (int | Sequence[int] | None = ()): Cut vectors to this width; train them for
            several.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
    """

def shards(
    store: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    format: Literal["hdf5", "lddl"] | None = "hdf5",
    max_length: int | Sequence[int] | None = (128, 512),
    shards: int | None = None,
    bin_size: int | None = 64,
    eval_share: float | None = 0.0,
    mask_rate: float | None = 0.15,
    whole_word: bool | None = False,
    dupe_factor: int | None = 5,
    short_share: float | None = 0.1,
    seed: int | None = 12345,
    workers: int | None = None,
    overwrite: bool | None = False,
) -> ShardsResult:
    """Write masked sentence pairs into `out`/128 and `out`/512. The same call resumes.

    Args:
        store: What `prepare` made.
        options: The flags of `snugfit shards`, such as `format="lddl"`.

    Raises:
        UserError: For anything that the caller can put right.

    Keyword Args:
        format (Literal['hdf5', 'lddl'] | None = 'hdf5'): NVIDIA's HDF5, or LDDL's Parquet.
        max_length (int | Sequence[int] | None = (128, 512)): A sequence length, once for each
            folder.
        shards (int | None = None): Training files for each length, or each bin.
        bin_size (int | None = 64): The width of LDDL's length bins, in tokens.
        eval_share (float | None = 0.0): The fraction of documents for test files.
        mask_rate (float | None = 0.15): The fraction of tokens masked.
        whole_word (bool | None = False): Mask all of a word's tokens or none.
        dupe_factor (int | None = 5): Passes over the text, with new pairs.
        short_share (float | None = 0.1): The fraction of documents cut into shorter pairs.
        seed (int | None = 12345): Seeds the pairs, their order and their masks.
        workers (int | None = None): The number of processes; by default, one for each core.
        overwrite (bool | None = False): Discard the shards that are in --out.
    """

def suggest(
    model: PathLike,
    pool: Data,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    count: int | None = 100,
    exclude: Data | None = (),
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    skip_bad_rows: bool | None = False,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    overwrite: bool | None = False,
) -> SuggestResult:
    """Pick the rows of `pool` that are most worth labelling next: uncertain, and varied.

    Args:
        model: A run's folder, or any stock model for classes, several labels or entities.
        pool: Unlabelled rows: as for `train`, as a list of texts, or as a text on each line.
        out: Also write the rows to this .csv, .xlsx or .jsonl file, or as Label Studio's tasks to
            a .json file. `train` reads any of them once it is filled in.
        options: The flags of `snugfit suggest`, such as `count=50` or `exclude="train.csv"`.

    Keyword Args:
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        count (int | None = 100): The number of rows to pick.
        exclude (Data | None = ()): Pick no text that is in this data. Repeatable.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        skip_bad_rows (bool | None = False): Skip malformed rows, and count them.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        overwrite (bool | None = False): Replace the file that --out names.
    """

def train(
    data: Data,
    out: PathLike,
    *,
    eval: Data | None = None,
    unlabeled: Data | None = None,
    config: PathLike | None = None,
    on_log: OnLog | None = None,
    task: Literal[
        "auto", "classify", "multilabel", "regress", "tag", "qa", "seq2seq", "embed", "rank"
    ]
    | None = "auto",
    text: str | Sequence[str] | None = (),
    header: bool | None = None,
    label: str | int | None = None,
    label_map: str | Sequence[str] | Mapping[Any, Any] | None = (),
    classes: PathLike | None = None,
    corrections: PathLike | Sequence[PathLike] | None = (),
    max_length: int | None = None,
    allow_pickle: bool | None = False,
    tokenizer: PathLike | None = None,
    dropout: float | None = None,
    attention_dropout: float | None = None,
    model: PathLike | None = None,
    lora: int | None = None,
    freeze_layers: int | None = None,
    new_head: bool | None = False,
    teacher: PathLike | None = None,
    keep_layers: int | None = None,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    seed: int | None = 0,
    warm_start: bool | None = None,
    class_weights: Literal["none", "balanced"] | None = "none",
    budget: float | None = None,
    lr: float | None = None,
    warmup: float | None = 0.1,
    schedule: Literal["linear", "polynomial", "cosine", "wsd", "constant"] | None = "linear",
    decay_power: float | None = 0.5,
    decay_share: float | None = 0.2,
    weight_decay: float | None = 0.01,
    adam_beta1: float | None = 0.9,
    adam_beta2: float | None = 0.999,
    adam_epsilon: float | None = 1e-08,
    max_grad_norm: float | None = 1.0,
    eval_share: float | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    metric: str | None = None,
    overlap: int | None = None,
    max_answer_tokens: int | None = None,
    no_answer_threshold: float | None = None,
    prefix: str | None = None,
    beams: int | None = None,
    max_new_tokens: int | None = None,
    dimensions: int | Sequence[int] | None = (),
    hard_negatives: int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: Literal["double", "single", "none"] | None = None,
    skip_lines: int | None = None,
    sheet: str | None = None,
    layout: Literal["table", "lines", "labelled-lines"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    skip_bad_rows: bool | None = False,
    device: str | None = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = "auto",
    micro_batch_tokens: int | None = None,
    checkpoint_every: int | None = None,
    checkpoint_minutes: float | None = 5.0,
    activation_checkpointing: bool | None = False,
    compile: bool | None = False,
    report: bool | None = True,
    tensorboard: bool | None = False,
    overwrite: bool | None = False,
    workers: str | int | None = None,
    ray_address: str | None = None,
    max_restarts: int | None = 3,
    shard_optimizer: bool | None = False,
) -> FinetuneResult:
    """Fine-tune for the task that the data poses, and save a stock Hugging Face model in `out`.

    The same call resumes an unfinished run, and returns the result of a finished one.

    Args:
        data: A path, glob, folder, URL or name such as "glue:cola"; a list of those; a list of
            dicts; a DataFrame; or a `datasets.Dataset`.
        eval: Validation data, in any of those forms. Without it, a folder's dev file is used, or
            else part of `data` is held out.
        unlabeled: More texts for a `teacher` to label: in any of those forms, as a list, as a text
            on each line, or as a token store.
        config: A TOML file of options.
        on_log: Called in this process with each line of metrics.jsonl, as a dict.
        options: The flags of `snugfit train`, such as `batch_size=16` or `warm_start=False`.

    Raises:
        UserError: For anything that the caller can put right.

    Keyword Args:
        task (Literal['auto', 'classify', 'multilabel', 'regress', 'tag', 'qa', 'seq2seq',
            'embed', 'rank'] | None = 'auto'): auto infers it from the data or the model.
        text (str | Sequence[str] | None = ()): The text column; twice for a pair.
        header (bool | None = None): Whether the first line holds column names.
        label (str | int | None = None): The label column, or several separated by commas.
        label_map (str | Sequence[str] | Mapping[Any, Any] | None = ()): OLD=NEW: rename a label
            of the data. Repeatable.
        classes (PathLike | None = None): The names of numbered labels, in order.
        corrections (PathLike | Sequence[PathLike] | None = ()): Apply this edited file from
            review. Repeatable.
        max_length (int | None = None): Truncate texts to this many tokens.
        allow_pickle (bool | None = False): Accept a model whose only weights are
            pytorch_model.bin.
        tokenizer (PathLike | None = None): Use this tokenizer instead of the model's own.
        dropout (float | None = None): The rate of all dropout layers.
        attention_dropout (float | None = None): The attention dropout rate.
        model (PathLike | None = None): auto (the default), fast, best, multilingual, a hub name
            or a folder.
        lora (int | None = None): Train LoRA adapters of this rank, then merge them.
        freeze_layers (int | None = None): Freeze the embeddings and the first N layers; 0
            freezes nothing.
        new_head (bool | None = False): Discard a fine-tuned model's head and labels.
        teacher (PathLike | None = None): Distil this trained model; --model is then the
            student.
        keep_layers (int | None = None): Make the student from the teacher's first N layers.
        epochs (float | None = None): Passes over the data; 0 stops after the warm start.
        max_steps (int | None = None): Train this many steps, unless --epochs ends first.
        batch_size (int | None = None): Rows per step, over all workers.
        seed (int | None = 0): Seeds initialization, shuffling and dropout.
        warm_start (bool | None = None): First fit the head on frozen features; the default for
            single texts.
        class_weights (Literal['none', 'balanced'] | None = 'none'): balanced weights the loss
            by inverse class frequency.
        budget (float | None = None): Compare starts, and train the best that fits.
        lr (float | None = None): The peak learning rate.
        warmup (float | None = 0.1): Warm-up steps; below 1, a fraction of all steps.
        schedule (Literal['linear', 'polynomial', 'cosine', 'wsd', 'constant'] | None =
            'linear'): The learning-rate schedule; wsd is warmup-stable-decay.
        decay_power (float | None = 0.5): The power of a polynomial schedule.
        decay_share (float | None = 0.2): The fraction of steps in wsd's decay.
        weight_decay (float | None = 0.01): Weight decay, except on biases and norms.
        adam_beta1 (float | None = 0.9): Adam's beta1: first-moment decay.
        adam_beta2 (float | None = 0.999): Adam's beta2: second-moment decay.
        adam_epsilon (float | None = 1e-08): Adam's epsilon, in the denominator.
        max_grad_norm (float | None = 1.0): The gradient clipping norm; 0 turns it off.
        eval_share (float | None = None): The fraction held out; 0 for none.
        eval_every (int | None = None): Steps between validations.
        patience (int | None = None): Stop early after this many validations without
            improvement; 0 never does.
        metric (str | None = None): The metric that picks the best model.
        overlap (int | None = None): Read long texts in windows that share this many tokens.
        max_answer_tokens (int | None = None): The longest answer span, in tokens.
        no_answer_threshold (float | None = None): Abstain if the null score beats the best span
            by more than this.
        prefix (str | None = None): Prepended to each seq2seq input, as in "summarize: ".
        beams (int | None = None): The beam width; 1 is greedy decoding.
        max_new_tokens (int | None = None): The most tokens to generate.
        dimensions (int | Sequence[int] | None = ()): Cut vectors to this width; train them for
            several.
        hard_negatives (int | None = None): Mine this many for each relevant passage.
        encoding (str | None = None): Such as cp1251. UTF-8/16 and cp1252 are detected.
        separator (str | None = None): comma, semicolon, tab, pipe, or any one character.
        quote (Literal['double', 'single', 'none'] | None = None): The quote character.
        skip_lines (int | None = None): Lines to skip before the table.
        sheet (str | None = None): The sheet of a workbook.
        layout (Literal['table', 'lines', 'labelled-lines'] | None = None): A plain table (no
            tool's export), a text on each line, or a label and a text.
        decimal (Literal['point', 'comma'] | None = None): The decimal separator.
        skip_bad_rows (bool | None = False): Skip malformed rows, and count them.
        device (str | None = 'auto'): auto, cpu, mps, cuda or cuda:N.
        precision (Literal['auto', 'fp32', 'bf16', 'fp16'] | None = 'auto'): auto trains in 16
            bits where that is fast, and scores in fp32.
        micro_batch_tokens (int | None = None): The token limit of a micro-batch. Lower it to
            save memory.
        checkpoint_every (int | None = None): Also save a checkpoint every N steps.
        checkpoint_minutes (float | None = 5.0): Minutes between checkpoints.
        activation_checkpointing (bool | None = False): Recompute activations to save memory.
        compile (bool | None = False): Use CUDA graphs for large batches as well as small.
        report (bool | None = True): Write OUT/report.html, which quotes some of the rows.
        tensorboard (bool | None = False): Also log to OUT/tensorboard.
        overwrite (bool | None = False): Discard the run that is in --out.
        workers (str | int | None = None): Use N Ray workers, or as many as fit from MIN to MAX.
        ray_address (str | None = None): The Ray cluster to join, or auto. All of it is used
            unless --workers limits that.
        max_restarts (int | None = 3): Restarts allowed after losing a worker.
        shard_optimizer (bool | None = False): Shard the optimizer state across workers.
    """
