"""What is done once before any worker pre-trains: making every choice that was left open."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.places import StoragePath, address
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.preparation.pretrain_data import Instances
from snugfit.jobs.pretrain import phases
from snugfit.jobs.pretrain.inputs import LanguageInputs
from snugfit.jobs.run_folder import RunFolder, defining, new_manifest
from snugfit.jobs.training.spec import JobSpec, plain
from snugfit.jobs.training.staging import InputStager
from snugfit.models.config import position_limit


def make_spec(
    inputs: LanguageInputs,
    options: PretrainOptions,
    folder: RunFolder,
    stager: InputStager,
    in_view: Collection[StoragePath],
) -> JobSpec:
    """`in_view` are the user's own stores, which the workers read where they are."""
    manifest = folder.earlier(options) or new_manifest(
        task=inputs.objective.name,
        options=defining(options),
        settings=_settle(inputs, options),
        fingerprints=inputs.fingerprints,
        model_revision=inputs.model.revision if inputs.model else None,
    )
    model = inputs.model and stager.model(inputs.model)
    has_own = inputs.tokenizer_folder != inputs.model
    payload = {
        "model": model,
        "tokenizer": stager.model(inputs.tokenizer_folder, weights=False) if has_own else model,
        "material": inputs.material.addresses(
            lambda store: address(store) if store in in_view else stager.cached(store)
        ),
    }
    return JobSpec(address(folder.path), plain(options), manifest, payload)


def _settle(inputs: LanguageInputs, options: PretrainOptions) -> dict[str, Any]:
    material, config, share = inputs.material, inputs.config, options.eval_share
    share = phases.eval_share(material.tokens) if share is None else share
    usual = min(material.usual_length, position_limit(config) or material.usual_length)
    settled, held_rows = [], []
    for own in phases.phase_options(options):
        length = own.max_length or usual
        train, held = material.feeds(inputs.objective, length, share)
        if not train.rows:
            raise UserError("No text is left to train on. Lower --eval-share, or add text.")
        settled.append(phases.settle_phase(own, config, length, train.rows, material.tokens))
        held_rows.append(held.rows)
    if (
        isinstance(material, Instances)
        and material.stores.keys() - material.tests
        and any(held_rows)
    ):
        log.warning(
            "The shards have no _test_ files, so their last rows are held out. Shards repeat "
            "their text, so the score will flatter the model."
        )

    first, steps = settled[0], sum(phase.steps for phase in settled)
    options = replace(
        options,
        objective=inputs.objective.name,  # type: ignore[arg-type]
        model=inputs.model.name if inputs.model else None,
        eval_share=share,
        eval_every=options.eval_every or phases.eval_every(first, steps, held_rows[0]),
        max_length=first.max_length,
        batch_size=first.batch_size,
        lr=first.lr,
    )
    return defining(options) | {"phases": [asdict(phase) for phase in settled]}
