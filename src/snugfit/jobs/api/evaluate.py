"""`snugfit evaluate`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.core.files import atomic_write
from snugfit.core.places import place_of
from snugfit.data.dataset.judgements import Judgements, grouped
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.labels import match_labels
from snugfit.data.dataset.source import open_source
from snugfit.data.dataset.splits import scoring_split
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.finetune.rows import checked_rows, names_for
from snugfit.jobs.inference.against import Scored, compare, noting_changes
from snugfit.jobs.inference.corpus_search import open_corpus, parse_with_corpus
from snugfit.jobs.inference.model_info import ModelInfo, find_trained
from snugfit.jobs.inference.search_scores import MINED_CANDIDATES, bm25_state
from snugfit.jobs.inference.spread import scorer_for
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import EvaluateOptions
from snugfit.jobs.parsing import PathLike, with_config
from snugfit.jobs.report.comparison import comparison, verdicts
from snugfit.jobs.report.findings import Findings, findings_of
from snugfit.jobs.report.page import write_page
from snugfit.jobs.results import EvaluateResult
from snugfit.jobs.run_folder import defining
from snugfit.jobs.scaling import ray_scaling
from snugfit.tasks.metrics.row_scores import Watch
from snugfit.tasks.metrics.uncertainty import interval

_ADVICE = "Fix the label, rename it with --label-map, or choose another column with --label."


@takes(EvaluateOptions)
def evaluate(
    model: PathLike,
    data: Data,
    *,
    report: PathLike | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> EvaluateResult:
    """Score a fine-tuned model on labelled data, or a `pretrain` run on text.

    The main metric gets a 95% interval. `against` compares it with another model's.

    Args:
        model: A run's folder, or the folder or hub name of any stock fine-tuned model.
        data: As for `train`; of a folder or a named data set, the dev part. For a pre-trained
            model, as for `prepare`, or a token store.
        report: An .html file to write, as a run's own report is.
        options: The flags of `snugfit evaluate`.
    """
    values = with_config({"report": report, **options}, config)
    page = place_of(name) if (name := values.pop("report", None)) else None
    settings, corpus = parse_with_corpus(EvaluateOptions, values)
    if page and (page.suffix.lower() not in (".html", ".htm") or page.is_dir()):
        raise UserError(f"--report {page} must name a file that ends in .html.")
    trained = find_trained(model, settings)
    result, findings = _score(trained, data, corpus, settings, page is not None)
    if page:
        shown = {"model": str(model), "data": as_paths(data)} | defining(settings)
        with atomic_write(page) as aside:
            write_page(aside, page.stem, result, shown, findings)
        log.info(f"The report is {page}")
    return result


def _score(
    trained: ModelInfo,
    data: Data,
    corpus: Data | None,
    settings: EvaluateOptions,
    is_reported: bool,
) -> tuple[EvaluateResult, Findings]:
    other = _other_model(trained, settings) if settings.against else None
    if trained.task is None:
        if ray_scaling(settings):
            log.warning("A pre-trained model is scored by this process alone, not by workers.")
        return trained.load_pretrained(settings).evaluate(data, settings), {}
    data, given = scoring_split(data, "dev", "test"), Columns(settings.text, settings.label)
    source = open_source(data, given, trained.columns, task=trained.task, hints=settings.hints)
    rows = checked_rows(source, trained.labels, settings, "the model's labels", _ADVICE, trained)

    with _judgements(trained, rows, corpus, settings) as judged:
        score = partial(_score_model, settings=settings, judged=judged)
        if other is None:
            ours, findings = score(trained, rows, is_reported=is_reported)
            return _result(ours, rows), findings
        their_rows = _as_labelled_for(other, rows, settings)
        with noting_changes() as changes:
            theirs, _ = score(other, their_rows, watch=changes.note_other)
            ours, findings = score(trained, rows, is_reported=is_reported, watch=changes.note_own)
    names = {name: rows.names[spelling] for spelling, name in their_rows.names.items()}
    against = compare(ours, theirs, changes, source.rows(), names)
    return _result(ours, rows) | {"against": against}, findings


def _other_model(trained: ModelInfo, settings: EvaluateOptions) -> ModelInfo:
    if trained.task is None:
        raise UserError(
            f"--against compares fine-tuned models, and {trained.folder.name} is only pre-trained. "
            "Evaluate each on the same text instead."
        )
    task = trained.task if trained.task in SEARCH_TASKS else settings.task  # for a stock model
    other = find_trained(str(settings.against), replace(settings, task=task))
    if other.task != trained.task:
        raise UserError(
            f"{trained.folder.name} is trained for {trained.task}, but {other.folder.name} for "
            f"{other.task or 'no task'}. Give --against a model for the same task."
        )
    return other


def _as_labelled_for(other: ModelInfo, rows: Labelled, settings: EvaluateOptions) -> Labelled:
    """Return the same rows under another model's names for their labels."""
    source, found, whose = rows.source, rows.found, f"the labels of {other.folder.name}"
    names = names_for(source, found, settings, other)
    names = match_labels(source, found, names, other.labels, whose, _ADVICE, other.has_ids)
    return Labelled.of(source, found, other.labels, names)


def _result(scored: Scored, rows: Labelled) -> EvaluateResult:
    result = EvaluateResult(task=scored.task.name, rows=len(rows), metrics=scored.metrics)
    if "queries" in scored.state:
        result["queries"] = scored.state["queries"]
    if by_row := scored.state.get("by_row"):
        result |= {"metric": by_row.metric, "interval": interval(by_row)}
    return result


def _score_model(
    trained: ModelInfo,
    rows: Labelled,
    settings: EvaluateOptions,
    judged: Judgements | None,
    is_reported: bool = False,
    watch: Watch | None = None,
) -> tuple[Scored, Findings]:
    with scorer_for(trained, settings, may_abstain="unanswerable" in rows.found.notes) as scorer:
        if judged is None:
            states = scorer.score(rows, len(rows), rows.source.halves, watch=watch)
        else:
            states = scorer.score_search(judged, watch=watch)
        task, state = scorer.info.task, states.total
        findings = findings_of(scorer, state, rows) if is_reported else {}
    if is_reported and judged is not None:
        bm25 = bm25_state(task, judged)
        findings |= comparison(task, {"model": state, "bm25": bm25}) | verdicts(
            state, {"BM25": bm25}
        )
    if misfits := state.get("misfits"):
        misfits.report(rows.source)
    if collapse := task.collapse(state):
        log.warning(f"{trained.folder.name}: {collapse}" if settings.against else collapse)
    return Scored(trained.folder.name, task, state, states.metrics(task)), findings


@contextmanager
def _judgements(
    trained: ModelInfo, rows: Labelled, corpus: Data | None, settings: EvaluateOptions
) -> Iterator[Judgements | None]:
    """Group the rows by query, if the task is a search."""
    if trained.task not in SEARCH_TASKS:
        yield None
        return
    name = rows.source.name
    with grouped(rows) as data:
        summary = data.summary
        if summary.unanswered == summary.queries:
            raise UserError(f"No query of {name} has a relevant passage. Check --text and --label.")
        if settings.corpus and summary.has_classes:
            raise UserError(f"{name} has classes, so its texts are searched. Leave --corpus out.")
        if settings.corpus:
            _use_corpus(data, name, open_corpus(settings, trained.columns, corpus), settings.corpus)
        if trained.task == "rank" and not summary.has_negatives:
            log.info(f"Every passage is relevant, so BM25 adds {MINED_CANDIDATES} to each query's.")
        yield data


def _use_corpus(data: Judgements, name: str, passages: Iterable[Row], corpus: str) -> None:
    held, relevant = data.use_corpus(row.texts[0] for row in passages)
    if not held:
        raise UserError(
            f"{corpus} has none of the relevant passages of {name}, which are matched by their "
            "text. Add them, or choose its columns with --corpus-text, such as title,text."
        )
    if held < relevant:
        log.warning(
            f"{corpus} lacks {counted(relevant - held, 'relevant passage')} of {name}, which count "
            "as missed. Passages are matched by their text."
        )
