"""The inputs of a few-shot run, checked as far as they can be without importing torch."""

from dataclasses import dataclass, fields
from itertools import islice

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, flag, listed
from snugfit.core.files import fingerprint
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.language import is_english
from snugfit.data.dataset.pool import Pool, as_table
from snugfit.data.dataset.source import open_source
from snugfit.data.dataset.splits import scoring_split, training_split
from snugfit.data.files.finding import Data
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.jobs.fewshot import names, prompts, reading
from snugfit.jobs.fewshot.models import WITH_PATTERNS, Models, find_models
from snugfit.jobs.fewshot.names import Meanings
from snugfit.jobs.fewshot.prompts import Prompt
from snugfit.jobs.finetune.rows import checked_rows
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.run_folder import RunFolder
from snugfit.tasks.fewshot.patterns import check_pattern

# The options that only some methods have.
_METHODS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("pattern", "verbalizer", "builtin", "find_words", "student"), WITH_PATTERNS),
    **dict.fromkeys(("repetitions", "mlm_weight", "merge", "distill"), WITH_PATTERNS),
    **dict.fromkeys(("student_steps", "student_lr", "temperature"), ("auto", *WITH_PATTERNS)),
    **dict.fromkeys(("generations", "growth"), ("ipet",)),
    **dict.fromkeys(("cloze_model", "nli_model"), ("auto",)),
    "preset": (*WITH_PATTERNS, "setfit"),
}


@dataclass(frozen=True)
class Inputs:
    method: str
    columns: Columns
    meanings: Meanings
    rows: Labelled | None
    eval_rows: Labelled | None
    pool: Pool | None
    prompts: list[Prompt]
    models: Models
    preview: list[Row]  # a few rows, which show the language and the length of the texts
    is_english: bool

    @property
    def counts(self) -> list[int]:
        """The number of labelled rows of each label."""
        return self.rows.counts if self.rows else [0] * len(self.meanings)

    @property
    def fingerprints(self) -> dict[str, str | None]:
        is_apart = self.eval_rows and not self.eval_rows.is_held_out
        return {
            "data": self.rows.source.fingerprint if self.rows else None,
            "eval": self.eval_rows.source.fingerprint if self.eval_rows and is_apart else None,
            "unlabeled": self.pool.fingerprint if self.pool else None,
            "labels": fingerprint(list(self.meanings.items()), self.rows and self.rows.names),
            "tokenizer": self.models.tokenizer.fingerprint(weights=False),
        } | {option: model.fingerprint() for option, model in self.models.found.items()}


def check_inputs(
    data: Data | None,
    unlabeled: Data | None,
    eval: Data | None,
    options: FewshotOptions,
    folder: RunFolder,
) -> Inputs:
    method = _method(options, data is not None, unlabeled is not None)
    data = None if data is None else training_split(data)[0]
    unlabeled = None if unlabeled is None else as_table(unlabeled)
    first = unlabeled if data is None else data
    assert first is not None
    sample = reading.first_rows(first, options, data is not None)
    builtin = prompts.builtin_for(options, sample) if method in WITH_PATTERNS else None
    given = reading.wanted_columns(sample, options, builtin, data is not None)

    source = None
    if data is not None:
        source = open_source(data, given, task="classify", hints=options.hints)
    columns = source.columns if source else Columns()
    meanings = names.meanings_of(source, options, builtin.meanings if builtin else {})
    rows = checked_rows(source, tuple(meanings), options, "the labels") if source else None
    pool = None
    if unlabeled is not None:
        like = sample if source else None
        pool, text = reading.open_like(unlabeled, given, like, columns, options)
        columns = columns if source else Columns(text, given.label)

    eval_rows = None
    if eval is not None:
        eval, wanted = scoring_split(eval, "dev", "test"), Columns(options.text, options.label)
        held_out = open_source(eval, wanted, columns, task="classify", hints=options.hints)
        advice = "Fix the label, rename it with --label-map, or name it as in --labels 1=sport."
        eval_rows = checked_rows(held_out, tuple(meanings), options, "the labels", advice)
    elif rows and options.eval_share:
        rows, eval_rows = rows.split(options.eval_share)
    log.info(
        f"Classifying into {len(meanings)} labels ({listed(meanings, 4)}) from "
        f"{counted(len(rows or ()), 'labelled row')} and {pool.count if pool else 0:,} unlabelled"
    )

    chosen = []
    if method == "auto":
        chosen = [prompts.probe_for(columns.text)]
        names.check_label_names(meanings, has_rows=bool(rows))
    elif method in WITH_PATTERNS:
        chosen = prompts.choose_prompts(options, builtin, meanings, columns.text)
    preview = pool.preview if pool else list(islice(rows or (), 200))
    english = is_english(preview)
    models = find_models(method, options, folder, english, len(columns.text) > 1)
    read = columns, meanings, rows, eval_rows, pool
    return Inputs(method, *read, chosen, models, preview, english)


def _method(options: FewshotOptions, has_rows: bool, has_pool: bool) -> str:
    for pattern in options.pattern:
        check_pattern(pattern)
    has_patterns = options.pattern or options.verbalizer or options.builtin or options.find_words
    method = "pet" if options.method == "auto" and has_patterns else options.method
    for option in fields(options):
        methods = _METHODS.get(option.name, (method,))
        if method not in methods and getattr(options, option.name) != option.default:
            raise UserError(
                f"{flag(option.name)} does nothing for --method {method}. Leave it out, or pass "
                f"--method {' or '.join(methods)}."
            )
    if not has_rows and not has_pool:
        raise UserError(
            "There is nothing to learn from. Give a file with a few labelled rows; or else "
            "--unlabeled FILE and --labels A,B,C."
        )
    if not has_rows and (method in ("adapet", "setfit") or options.eval_share):
        what = "--eval-share" if options.eval_share else f"--method {method}"
        raise UserError(f"{what} needs labelled rows. Give a file of them, or leave it out.")
    needs = {"--method ipet": method == "ipet", "--adapt": options.adapt}
    needs["--mlm-weight"] = bool(options.mlm_weight and method != "adapet")
    if not has_pool and (what := next(filter(needs.get, needs), "")):
        raise UserError(f"{what} needs unlabelled texts. Add --unlabeled FILE, or leave it out.")
    has_pool_mlm = options.mlm_weight or options.preset
    is_alone = not options.distill and method != "ipet" and not has_pool_mlm
    if has_pool and has_rows and not options.adapt and (method == "setfit" or is_alone):
        what = "--no-distill" if is_alone else "--method setfit"
        log.warning(f"With {what}, the unlabelled rows are not used.")
    if method == "pet" and not has_rows and (options.max_steps or options.epochs):
        log.warning(
            "Without labelled rows no pattern's model is trained, so --max-steps and --epochs do "
            "nothing. --student-steps sets how long the classifier learns."
        )
    return method
