"""Fine-tuning set-up before any worker starts: tokenizing, and resolving every default."""

from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line
from snugfit.core.files import fingerprint
from snugfit.core.places import address
from snugfit.data.dataset.cached_rows import cache_rows, keep
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.pool import spread_sample
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.engine.speed import Speed
from snugfit.jobs.finetune.budget import FORWARD
from snugfit.jobs.finetune.inputs import Inputs
from snugfit.jobs.finetune.preparing import Prepared, prepare
from snugfit.jobs.finetune.race import RACE_SHARE, RacePayload
from snugfit.jobs.finetune.search_rows import search_rows
from snugfit.jobs.finetune.starts import obtainable
from snugfit.jobs.finetune.worker import FinetunePayload
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.training import setup
from snugfit.jobs.training.costs import Cost, training_speed
from snugfit.jobs.training.spec import JobSpec, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.models.hub import download_seconds, locate

_MOST_RIVALS = 4
_STEPS = 1000  # to estimate a step's time over, since the first ones are slower on a GPU
_TRIAL_ROWS, _TRIAL_TOKENS = 20_000, 5_000_000  # the most that trials draw from, held in memory
_MOST_USUAL_SHARE = 0.8  # of the budget; if the usual plan takes more, there is no time to compare
_RIVAL_EPOCHS = 1.5  # the least that must fit in what the trials leave of the budget


def make_spec(
    inputs: Inputs, options: TrainOptions, folder: RunFolder, stager: InputStager, began: float
) -> JobSpec:
    """Build the workers' spec. `began` is when the job did, by `job_time`."""
    setup.check_device(options)
    earlier = folder.earlier
    raced = (earlier or {}).get("starts", [])
    settings = raced[0]["settings"] if raced else earlier and earlier["settings"]
    search = search_rows(inputs.rows, options, inputs.continued)
    if search:
        log.info(f"Loss: {search.loss}")
    starts, race = [prepare(inputs, options, settings, search)], None
    if options.budget:
        speed = stager.launcher.run_on_one(partial(training_speed, options))
        if earlier:
            starts += [_same_rival(starts[0], options, **each) for each in raced[1:]]
        else:
            starts += _rivals(starts[0], options, speed)
        race = RacePayload(
            sample=stager.cached(_trial_rows(starts[0], options)),
            row_seconds=[_row_seconds(start.config, start, speed) for start in starts],
            started=began + download_seconds(),
        )
    payload = payload_of(starts, stager, race, search.loss if search else None)
    manifest = earlier or manifest_of(starts, options)
    return JobSpec(address(folder.path), to_json(options), manifest, to_json(payload))


def payload_of(
    starts: list[Prepared], stager: InputStager, race: RacePayload | None, loss: str | None
) -> FinetunePayload:
    rows, held_out, task = starts[0].inputs.rows, starts[0].inputs.eval_rows, starts[0].task
    return FinetunePayload(
        starts=[to_json(start.staged(stager)) for start in starts],
        race=to_json(race) if race else None,
        held_out=stager.cached(keep(held_out).folder) if held_out else None,
        rows=len(rows),
        eval_rows=len(held_out),
        halves=held_out.source.halves,
        sample=[] if held_out or task.name in SEARCH_TASKS else _sample(rows, task.check_rows),
        loss=loss,
    )


def _rivals(first: Prepared, options: TrainOptions, speed: Speed) -> list[Prepared]:
    """Prepare the other starts that the budget can afford. No others are downloaded."""
    inputs, rivals = first.inputs, list[Prepared]()
    seconds = 60 * (options.budget or 0) / len(inputs.rows)  # for each row
    usual = _row_seconds(first.config, first, speed) * (first.hparams.epochs + FORWARD)
    if inputs.need is None or usual > _MOST_USUAL_SHARE * seconds:
        return []
    affordable = [
        start
        for start in inputs.need.rivals(inputs.model.name)
        if _RIVAL_EPOCHS * _row_seconds(start, first, speed) <= (1 - RACE_SHARE) * seconds
    ]
    for start, folder in islice(obtainable(affordable), _MOST_RIVALS):
        try:
            rivals.append(
                prepare(inputs.starting_from(folder, options), options, None, first.derived)
            )
        except UserError as error:  # such as a --max-length that it does not allow
            log.warning(f"Leaving out {start.name}: {first_line(error)}.")
    return rivals


def _same_rival(
    first: Prepared, options: TrainOptions, model: str, revision: str, settings: dict[str, Any]
) -> Prepared:
    folder = locate(model, revision=revision)
    return prepare(first.inputs.starting_from(folder, options), options, settings, first.derived)


def _row_seconds(config: Any, like: Prepared, speed: Speed) -> float:
    """Estimate the time that a model of this size takes to train on one row."""
    tokens, example = like.store.tokens, like.store.tokens / len(like.store)
    cost = Cost.of(config, min(example, like.hparams.max_length), speed)  # which may be windows
    steps, sequences = len(like.store) / like.hparams.batch_size, tokens / cost.tokens
    return cost.training(_STEPS, sequences / steps) / _STEPS * steps / len(like.inputs.rows)


def _trial_rows(start: Prepared, options: TrainOptions) -> Path:
    rows = start.derived or start.inputs.rows
    size = min(_TRIAL_ROWS, max(_TRIAL_TOKENS * len(rows) // start.store.tokens, 2))
    key = fingerprint(rows.fingerprint, size, options.seed)
    return cache_rows(key, spread_sample(rows, len(rows), size, options.seed)).folder


def _sample(rows: Labelled, count: int) -> list[Any]:
    """Take evenly spaced training rows, on which to notice a collapse."""
    stride = max(min(len(rows), 100_000) // count, 1)
    return list(islice(rows, 0, stride * count, stride))


def manifest_of(starts: list[Prepared], options: TrainOptions) -> dict[str, Any]:
    inputs = starts[0].inputs
    given = defining(replace(options, model=inputs.model_name))
    choices = asdict(inputs.rows.source.columns) | {"eval_share": inputs.eval_share}
    choices |= {"task": inputs.task, "metric": starts[0].task.metric, "model": inputs.model.name}
    renamed = {old: new for old, new in inputs.rows.names.items() if old != new}
    raced = [
        {"model": x.inputs.model.name, "revision": x.inputs.model.revision, "settings": x.settings}
        for x in starts
    ]
    return new_manifest(
        task=inputs.task,
        options=given,
        settings=given | choices | starts[0].settings,
        spellings=(inputs.continued.spellings if inputs.continued else {}) | renamed,
        fingerprints=inputs.fingerprints,
        model_revision=inputs.model.revision,
        auto=inputs.is_auto,
        starts=raced if options.budget else [],
    )
