"""Few-shot set-up before any worker starts: choosing the plan, and sampling the pool."""

from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, listed
from snugfit.core.files import fingerprint
from snugfit.core.places import address
from snugfit.data.dataset.cached_rows import CachedRows, cache_rows, keep
from snugfit.data.dataset.pool import fragments, spread_sample
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.fewshot import plan as planning
from snugfit.jobs.fewshot.context import FewshotPayload
from snugfit.jobs.fewshot.inputs import Inputs
from snugfit.jobs.fewshot.models import WITH_PATTERNS, Models
from snugfit.jobs.fewshot.plan import Approach, Plan
from snugfit.jobs.fewshot.planner import Planner
from snugfit.jobs.fewshot.prompts import Prompt
from snugfit.jobs.fewshot.teachers import choose_teachers
from snugfit.jobs.options import FewshotOptions
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.training import setup
from snugfit.jobs.training.costs import training_speed
from snugfit.jobs.training.spec import JobSpec, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.tasks.fewshot.cloze import Cloze


def make_spec(
    inputs: Inputs, options: FewshotOptions, folder: RunFolder, stager: InputStager
) -> JobSpec:
    setup.check_device(options)
    models, earlier = inputs.models, folder.earlier
    planner = Planner(inputs, options, stager.launcher.run_on_one(partial(training_speed, options)))
    tokenizer = planner.tokenizer(models, models.cloze or "model")
    prompts, planner.word_sizes = _check_prompts(inputs, tokenizer)
    if earlier:
        plan = Plan.stored(earlier["plan"])
    elif inputs.method == "auto":
        models, plan = choose_teachers(planner, folder)
    else:
        plan = planner.plan(models, Approach())
    _announce(planner, models, plan)

    def staged(option: str) -> list[Any]:
        places = stager.model_and_tokenizer(models.found[option], models.tokenizer_of(option))
        return [*places, planner.tokenizer(models, option).max_length]

    shots = min(len(inputs.rows or ()), planning.MOST_SHOTS) * (inputs.method == "auto")
    adapted = min(options.adapt * planning.ADAPT_BATCH, inputs.pool.count) if inputs.pool else 0
    cached = {
        "rows": inputs.rows and (keep(inputs.rows), len(inputs.rows)),
        "eval": inputs.eval_rows and (keep(inputs.eval_rows), len(inputs.eval_rows)),
        "pool": plan.pool_rows and _sample(inputs, shots, plan.pool_rows, options.seed),
        "adapt": adapted and _sample(inputs, 0, adapted, options.seed),
    }
    payload = FewshotPayload(
        student=staged(models.student),
        cloze=staged(models.cloze) if models.cloze else None,
        cached={name: [stager.cached(x[0].folder), x[1]] for name, x in cached.items() if x},
        meanings=inputs.meanings,
        counts=inputs.counts,
        shots=shots,
        has_pool=inputs.pool is not None,
        prompts=[(prompt.pattern, prompt.words) for prompt in prompts[: plan.patterns]],
        encoder=staged("model" if inputs.method == "auto" else models.student),
        nli=staged(models.nli) if models.nli else None,
    )
    manifest = earlier or _manifest(replace(inputs, models=models), options, plan)
    return JobSpec(address(folder.path), to_json(options), manifest, to_json(payload))


def _check_prompts(inputs: Inputs, tokenizer: Tokenizer) -> tuple[list[Prompt], tuple[int, ...]]:
    """Check the verbalizers, and return the prompts and their words' lengths in tokens.

    Label names that cannot serve as words are dropped, for PETAL to replace.
    """
    prompts, word_sizes, labels = list(inputs.prompts), set[int](), tuple(inputs.meanings)
    unseen = [label for label, count in zip(labels, inputs.counts, strict=True) if not count]
    for index, (pattern, words, are_names) in enumerate(prompts * (inputs.method != "auto")):
        try:
            task = words and Cloze.of(labels, inputs.columns.text, pattern, words, tokenizer)
        except UserError as error:
            if not are_names or unseen:
                raise
            if index == 0:
                log.warning(f"{error} For now, PETAL finds words.")
            prompts[index], task = Prompt(pattern, None), None
        if task:
            _, lengths = task.verbalizer.table(task.encode(inputs.preview, tokenizer))
            word_sizes |= set(lengths.max(0).tolist())
        elif unseen:
            raise UserError(
                f"There is no word for {listed(unseen)}, and no labelled row to find one from. "
                "Give each label its words, as in --verbalizer LABEL=WORD."
            )
    return prompts, tuple(sorted(word_sizes or {1}))


def _announce(planner: Planner, models: Models, plan: Plan) -> None:
    inputs, options, sizes = planner.inputs, planner.options, planner.sizes(models, plan.approach)
    minutes = planner.seconds(models, plan) / 60
    log.info(f"Plan for {inputs.method}, about {minutes:,.1f} minutes here:")
    log.info(planning.describe(plan, options, sizes, models))
    if plan.keeps_head and inputs.pool:
        log.info("The unlabelled rows are not needed, since the teacher is itself the classifier.")
    if minutes > options.budget and not options.preset:
        log.warning(f"No plan with these settings fits in --budget {options.budget:g} minutes.")
    if inputs.method in WITH_PATTERNS and options.distill and not inputs.pool:
        log.warning(
            "With no --unlabeled texts the classifier can learn only a part of what the patterns "
            "know. Add some, or keep the pattern's own model with --no-distill."
        )
    if sizes.shots > planning.MOST_SHOTS and inputs.method not in WITH_PATTERNS:
        log.warning(
            f"{inputs.method} learns from {planning.MOST_SHOTS:,} of the {sizes.shots:,} labelled "
            "rows. With so many, `snugfit train` will do better."
        )


def _sample(inputs: Inputs, shots: int, size: int, seed: int) -> tuple[CachedRows, int]:
    """Cache `shots` labelled rows, then `size` rows of the pool (or fragments, without one)."""
    rows, pool = inputs.rows, inputs.pool

    def labelled(count: int) -> list[Row]:
        return list(spread_sample(rows or (), len(rows or ()), count, seed))

    others = pool.sample(size, seed) if pool else fragments(labelled(size), size, seed)
    sources = rows and rows.fingerprint, pool and pool.fingerprint
    key = fingerprint("sample", sources, shots, size, seed)
    return cache_rows(key, chain(labelled(shots) if shots else (), others)), shots + size


def _manifest(inputs: Inputs, options: FewshotOptions, plan: Plan) -> dict[str, Any]:
    models, names = inputs.models, inputs.rows.names if inputs.rows else {}
    given = defining(replace(options, **models.names))  # type: ignore[arg-type]
    return new_manifest(
        task="classify",
        options=given,
        settings=given | {"method": inputs.method} | asdict(inputs.columns),
        plan=asdict(plan),
        spellings={old: new for old, new in names.items() if old != new},
        fingerprints=inputs.fingerprints,
        **{f"{option}_revision": model.revision for option, model in models.found.items()},
    )
