"""`snugfit evaluate`."""

from collections.abc import Iterable
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.core.files import atomic_write
from snugfit.core.places import place_of
from snugfit.data.dataset.judgements import Judgements, grouped
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.source import open_source
from snugfit.data.dataset.splits import scoring_split
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.finetune.rows import checked_rows
from snugfit.jobs.inference.corpus_search import open_corpus, parse_with_corpus
from snugfit.jobs.inference.model_info import ModelInfo, find_trained
from snugfit.jobs.inference.search_scores import MINED_CANDIDATES, bm25_state
from snugfit.jobs.inference.spread import scorer_for
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import EvaluateOptions
from snugfit.jobs.parsing import PathLike, with_config
from snugfit.jobs.report.comparison import comparison
from snugfit.jobs.report.findings import Findings, findings_of
from snugfit.jobs.report.page import write_page
from snugfit.jobs.results import EvaluateResult
from snugfit.jobs.run_folder import defining
from snugfit.jobs.scaling import ray_scaling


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
    if trained.task is None:
        if ray_scaling(settings):
            log.warning("A pre-trained model is scored by this process alone, not by workers.")
        return trained.load_pretrained(settings).evaluate(data, settings), {}
    data, given = scoring_split(data, "dev", "test"), Columns(settings.text, settings.label)
    source = open_source(data, given, trained.columns, task=trained.task, hints=settings.hints)
    advice = "Fix the label, rename it with --label-map, or choose another column with --label."
    whose = "the model's labels"
    rows = checked_rows(source, trained.labels, settings, whose, advice, trained)

    if trained.task in SEARCH_TASKS:
        return _score_search(trained, rows, corpus, settings, is_reported)
    with scorer_for(trained, settings, may_abstain="unanswerable" in rows.found.notes) as scorer:
        task, metric_states = scorer.info.task, scorer.score(rows, len(rows), source.halves)
        findings = findings_of(scorer, metric_states.total, rows) if is_reported else {}
    if misfits := metric_states.total.get("misfits"):
        misfits.report(source)
    if collapse := task.collapse(metric_states.total):
        log.warning(collapse)
    metrics = metric_states.metrics(task)
    return EvaluateResult(task=trained.task, rows=len(rows), metrics=metrics), findings


def _score_search(
    trained: ModelInfo,
    rows: Labelled,
    corpus: Data | None,
    settings: EvaluateOptions,
    is_reported: bool,
) -> tuple[EvaluateResult, Findings]:
    name, findings = rows.source.name, {}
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
        with scorer_for(trained, settings) as scorer:
            task, state = scorer.info.task, scorer.score_search(data).total
        if is_reported:
            findings = comparison(task, {"model": state, "bm25": bm25_state(task, data)})
    metrics, queries = task.metrics(state), state["queries"]
    return EvaluateResult(
        task=task.name, rows=len(rows), queries=queries, metrics=metrics
    ), findings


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
