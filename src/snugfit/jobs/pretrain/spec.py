"""Pre-training set-up before any worker starts: resolving every default."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.places import StoragePath, address
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.preparation.pretrain_data import Instances
from snugfit.jobs.pretrain import phases
from snugfit.jobs.pretrain.inputs import PretrainInputs
from snugfit.jobs.pretrain.worker import PretrainPayload
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.training.spec import JobSpec, to_json
from snugfit.jobs.training.staging import InputStager
from snugfit.models.config import position_limit


def make_spec(
    inputs: PretrainInputs,
    options: PretrainOptions,
    folder: RunFolder,
    stager: InputStager,
    user_stores: Collection[StoragePath],
) -> JobSpec:
    """Resolve the settings and stage the inputs, but for `user_stores`, which are read in place."""
    manifest = folder.earlier(options) or new_manifest(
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
    payload = PretrainPayload(model, tokenizer, data)
    return JobSpec(address(folder.path), to_json(options), manifest, to_json(payload))


def _resolve_settings(inputs: PretrainInputs, options: PretrainOptions) -> dict[str, Any]:
    data, config, share = inputs.data, inputs.config, options.eval_share
    share = phases.eval_share(data.tokens) if share is None else share
    usual = min(data.usual_length, position_limit(config) or data.usual_length)
    resolved, eval_rows = [], []
    for own in phases.phase_options(options):
        length = own.max_length or usual
        train, held_out = data.sources(inputs.objective, length, share)
        if not train.rows:
            raise UserError("No text is left to train on. Lower --eval-share, or add text.")
        resolved.append(phases.resolve_phase(own, config, length, train.rows, data.tokens))
        eval_rows.append(held_out.rows)
    if isinstance(data, Instances) and data.stores.keys() - data.tests and any(eval_rows):
        log.warning(
            "The shards have no _test_ files, so their last rows are held out. Shards repeat "
            "their text, so the score will flatter the model."
        )

    first, steps = resolved[0], sum(phase.steps for phase in resolved)
    options = replace(
        options,
        objective=inputs.objective.name,  # type: ignore[arg-type]
        model=inputs.model.name if inputs.model else None,
        eval_share=share,
        eval_every=options.eval_every or phases.eval_every(first, steps, eval_rows[0]),
        max_length=first.max_length,
        batch_size=first.batch_size,
        lr=first.lr,
    )
    return defining(options) | {"phases": [asdict(phase) for phase in resolved]}
