"""The choice of the `auto` method's teachers. None is downloaded that the budget would drop."""

from collections.abc import Callable, Iterator
from functools import cache

from snugfit.core.console import log
from snugfit.jobs.fewshot.models import Models, default_name, fetched
from snugfit.jobs.fewshot.names import phrases_of
from snugfit.jobs.fewshot.plan import Approach, Plan
from snugfit.jobs.fewshot.planner import Planner
from snugfit.jobs.fewshot.trial import Trial, can_try
from snugfit.jobs.run_folder import RunFolder
from snugfit.models import starts
from snugfit.tasks.fewshot.inference import OPINION, RELATIONS, name_hypotheses, name_weights

_FEW_LABELS, _MOST_LABELS = 3, 6  # with more, inference is both slow and worse than embeddings
# In units of `skill`. On a few rows the trial is noisy, and with few labels it costs less to take
# the inference model wrongly than to leave it out wrongly.
_LEAST_SKILL, _BENEFIT_OF_DOUBT = 0.3, 0.25
_WORTH_MORE_PASSES = 0.1  # the lead that justifies a pass for each label

_Choice = tuple[Models, Approach]
_Candidates = Callable[[Approach], Iterator[Models]]


def choose_teachers(planner: Planner, folder: RunFolder) -> tuple[Models, Plan]:
    """Add a default inference model where it helps, or else a masked LM, and plan the run."""
    inputs, options, models = planner.inputs, planner.options, planner.inputs.models
    is_chosen = models.cloze or options.model or options.tokenizer or options.nli_model

    @cache
    def fetch(name: str) -> Models | None:
        return fetched(models.with_nli(name), options, folder)

    def candidates(use: Approach) -> Iterator[Models]:
        """Yield the models with each inference model that fits the budget, the largest first."""
        if models.nli:
            yield models
        elif inputs.is_english and not is_chosen:
            for start in starts.ranked((starts.INFERENCE,), is_english=True, is_large=True):
                if planner.fits(models.with_nli(start.name), use) and (found := fetch(start.name)):
                    yield found

    choose = _for_pairs if len(inputs.columns.text) > 1 else _for_texts
    chosen, use = choose(planner, candidates)
    if not (chosen.nli or models.cloze or options.cloze_model):
        wanted = models.with_cloze(default_name(starts.MASKED_LM, inputs.is_english))
        plan = planner.plan(wanted, use)
        if plan.patterns and (found := fetched(wanted, options, folder)):
            return found, plan
    return chosen, planner.plan(chosen, use)


def _for_pairs(planner: Planner, candidates: _Candidates) -> _Choice:
    """Find whether the labels tell entailment, similarity or, as with a title and a body, topic."""
    inputs, given, own_head = planner.inputs, planner.inputs.models, Approach(keeps_head=True)
    is_named = name_weights(list(inputs.meanings.values()), RELATIONS).any()
    is_tried = can_try(inputs.counts) and len(inputs.meanings) <= _MOST_LABELS
    models = next(candidates(own_head), given) if is_named or is_tried else given
    can_keep_head = models.student_infers and not models.cloze
    if not is_tried:
        return models, Approach(keeps_head=can_keep_head and bool(is_named or inputs.rows))

    trial = Trial(inputs, planner.options, models, planner.tokenizer)
    skills = {"inference": trial.of_inference(())} if can_keep_head else {}
    skills["similarity"], embedded = trial.of_similarity(), trial.of_embeddings()
    _report(skills | {"embedding": embedded})
    if embedded > max(max(skills.values()) + _BENEFIT_OF_DOUBT, _LEAST_SKILL):
        return given, Approach()
    if skills["similarity"] < max(skills.get("inference", 0), _LEAST_SKILL):
        # Even where nothing frozen tells the labels apart, fine-tuning on them may.
        return (models, own_head) if can_keep_head else (given, Approach())
    return next(candidates(Approach(compares=True)), given), Approach(compares=True)


def _for_texts(planner: Planner, candidates: _Candidates) -> _Choice:
    """Ask for the text's opinion, or about each label's name, if that tells the labels apart."""
    inputs, given, labels = planner.inputs, planner.inputs.models, len(planner.inputs.meanings)
    named = name_hypotheses(phrases_of(inputs.meanings))
    use, is_tried = Approach(named or OPINION), can_try(inputs.counts) and labels <= _MOST_LABELS
    is_wanted = given.nli or is_tried or (named and labels <= _FEW_LABELS)
    if not (is_wanted and (models := next(candidates(use), None))):
        return given, Approach()
    if not is_tried:
        return models, use

    trial = Trial(inputs, planner.options, models, planner.tokenizer)
    inferred = trial.of_inference(OPINION)
    if named and (by_name := trial.of_inference(named)) > inferred + _WORTH_MORE_PASSES:
        inferred = by_name
    else:
        use = Approach(OPINION)
    if given.nli:
        return models, use
    embedded = trial.of_embeddings()
    _report({"inference": inferred, "embedding": embedded})
    lead = -_BENEFIT_OF_DOUBT if labels <= _FEW_LABELS else _WORTH_MORE_PASSES
    least = max(embedded + lead, _LEAST_SKILL)
    return (models, use) if inferred >= least else (given, Approach())


def _report(skills: dict[str, float]) -> None:
    figures = ", ".join(f"{name} {skill:.2f}" for name, skill in skills.items())
    log.info(f"Correlation with the labels: {figures}")
