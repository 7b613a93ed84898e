"""Pre-training set-up before any worker starts: resolving every default."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.places import StoragePath, address
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.preparation.pretrain_data import Instances
from snugfit.jobs.pretrain import defaults
from snugfit.jobs.pretrain.inputs import PretrainInputs
from snugfit.jobs.pretrain.parts import PretrainPayload
from snugfit.jobs.pretrain.phases import phase_options
from snugfit.jobs.pretrain.plan import Split, make_plan
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.training.spec import JobSpec, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.models.config import position_limit
from snugfit.models.hub import download_seconds


def make_spec(
    inputs: PretrainInputs,
    options: PretrainOptions,
    folder: RunFolder,
    stager: InputStager,
    user_stores: Collection[StoragePath],
    began: float,
) -> JobSpec:
    """Resolve the settings and stage the inputs, but for `user_stores`, which are read in place.

    `began` is when the job did, by `job_time`.
    """
    manifest = folder.earlier or new_manifest(
        task=inputs.objective.name,
        options=defining(options),
        settings=_resolve_settings(inputs, options),
        fingerprints=inputs.fingerprints,
        model_revision=inputs.model.revision if inputs.model else None,
    )
    model = None
    if inputs.model:
        model, tokenizer = stager.model_and_tokenizer(inputs.model, inputs.tokenizer_folder)
    else:
        tokenizer = stager.model(inputs.tokenizer_folder, weights=False)
    data = inputs.data.addresses(lambda x: address(x) if x in user_stores else stager.cached(x))
    payload = PretrainPayload(model, tokenizer, data, started=began + download_seconds())
    return JobSpec(address(folder.path), to_json(options), manifest, to_json(payload))


def _resolve_settings(inputs: PretrainInputs, options: PretrainOptions) -> dict[str, Any]:
    data, config, share = inputs.data, inputs.config, options.eval_share
    share = defaults.eval_share(data.tokens) if share is None else share
    usual = min(data.usual_length, position_limit(config) or data.usual_length)
    lengths = [own.max_length or usual for own in phase_options(options)]
    splits = [Split.of(data, inputs.objective, length, share) for length in lengths]
    if not all(each.train.rows for each in splits):
        raise UserError("No text is left to train on. Lower --eval-share, or add text.")
    validates = any(each.held_out.rows for each in splits)
    if isinstance(data, Instances) and data.stores.keys() - data.tests and validates:
        log.warning(
            "The shards have no _test_ files, so their last rows are held out. Shards repeat "
            "their text, so the score will flatter the model."
        )

    plan = make_plan(phase_options(options), splits, config, data.tokens)
    options = replace(
        options,
        objective=inputs.objective.name,  # type: ignore[arg-type]
        model=inputs.model.name if inputs.model else None,
        eval_share=share,
    )
    # The tuned weights know something of the text, and a run of no steps is to learn nothing.
    initialization = "tuned" if defaults.is_tuned(options) and plan.steps else "stock"
    return defining(options) | plan.settings | {"initialization": initialization}
