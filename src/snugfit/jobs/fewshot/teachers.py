"""The choice of the `auto` method's teachers. None is downloaded that the budget would drop."""

from collections.abc import Callable, Iterator
from functools import cache

from snugfit.core.console import log
from snugfit.jobs.fewshot.models import Models, default_name, fetched
from snugfit.jobs.fewshot.names import phrases_of
from snugfit.jobs.fewshot.plan import Inference, Plan
from snugfit.jobs.fewshot.planner import Planner
from snugfit.jobs.fewshot.trial import Trial, can_try
from snugfit.jobs.run_folder import RunFolder
from snugfit.models import starts
from snugfit.tasks.fewshot.inference import OPINION, RELATIONS, name_hypotheses, name_weights

_FEW_LABELS, _MOST_LABELS = 3, 6  # with more, inference is both slow and worse than embeddings
# In units of `skill`. On a few rows the trial is noisy, and with few labels it costs less to take
# the inference model wrongly than to leave it out wrongly.
_LEAST_SKILL, _BENEFIT_OF_DOUBT = 0.3, 0.25
_WORTH_MORE_PASSES = 0.1

_Choice = tuple[Models, Plan]
_Candidates = Callable[[Inference], Iterator[Models]]


def choose_teachers(planner: Planner, folder: RunFolder) -> _Choice:
    """Add a default inference model where it helps, or else a masked LM, and plan the run."""
    inputs, options, models = planner.inputs, planner.options, planner.inputs.models
    is_chosen = models.cloze or options.model or options.tokenizer or options.nli_model

    @cache
    def fetch(name: str) -> Models | None:
        return fetched(models.with_nli(name), options, folder)

    def candidates(use: Inference) -> Iterator[Models]:
        """Yield the models with each inference model that fits the budget, the largest first."""
        if models.nli:
            yield models
        elif inputs.is_english and not is_chosen:
            for start in starts.ranked((starts.INFERENCE,), is_english=True, is_large=True):
                if planner.fits(models.with_nli(start.name), use) and (found := fetch(start.name)):
                    yield found

    choose = _for_pairs if len(inputs.columns.text) > 1 else _for_texts
    if choice := choose(planner, candidates):
        return choice
    if not (models.cloze or options.cloze_model):
        wanted = models.with_cloze(default_name(starts.MASKED_LM, inputs.is_english))
        plan = planner.plan(wanted)
        if plan.patterns and (found := fetched(wanted, options, folder)):
            return found, plan
    return models, planner.plan(models)


def _for_pairs(planner: Planner, candidates: _Candidates) -> _Choice | None:
    """Keep the inference model's head, unless the labels are rather a matter of similarity."""
    inputs, use = planner.inputs, Inference(keeps_head=True)
    can_keep = inputs.rows or name_weights(list(inputs.meanings.values()), RELATIONS).any()
    if not (can_keep or inputs.models.nli) or not (models := next(candidates(use), None)):
        return None
    if not (can_keep and models.student_infers) or models.cloze:
        return models, planner.plan(models, Inference())
    if can_try(inputs.counts):
        trial = Trial(inputs, planner.options, models, planner.tokenizer)
        inferred, embedded = trial.of_inference(()), trial.of_embeddings()
        _report(inferred, embedded)
        is_similarity = embedded > max(inferred, _LEAST_SKILL)
        if is_similarity and (taught := next(candidates(Inference()), None)):
            return taught, planner.plan(taught, Inference())
    return models, planner.plan(models, use)


def _for_texts(planner: Planner, candidates: _Candidates) -> _Choice | None:
    """Ask for the text's opinion, or about each label's name, if that tells the labels apart."""
    inputs = planner.inputs
    named, labels = name_hypotheses(phrases_of(inputs.meanings)), len(inputs.meanings)
    is_tried = can_try(inputs.counts) and labels <= _MOST_LABELS
    hypotheses, is_wanted = named or OPINION, inputs.models.nli is not None
    if not (is_wanted or is_tried or (named and labels <= _FEW_LABELS)):
        return None
    if not (models := next(candidates(Inference(hypotheses)), None)):
        return None
    if is_tried:
        trial = Trial(inputs, planner.options, models, planner.tokenizer)
        inferred = trial.of_inference(OPINION)
        if named and (by_name := trial.of_inference(named)) > inferred + _WORTH_MORE_PASSES:
            inferred = by_name
        else:
            hypotheses = OPINION
        if not is_wanted:
            embedded = trial.of_embeddings()
            _report(inferred, embedded)
            if inferred < max(embedded - _BENEFIT_OF_DOUBT * (labels <= _FEW_LABELS), _LEAST_SKILL):
                return None
    return models, planner.plan(models, Inference(hypotheses))


def _report(inferred: float, embedded: float) -> None:
    log.info(f"Correlation with the labels: inference {inferred:.2f}, embeddings {embedded:.2f}")
