"""A worker's part in a few-shot run."""

from dataclasses import replace

import numpy as np

from snugfit.core.console import log
from snugfit.core.examples import Examples
from snugfit.core.seeds import row_keys
from snugfit.jobs import defaults
from snugfit.jobs.fewshot.context import Kit, rows_at
from snugfit.jobs.fewshot.methods import auto, pet, setfit
from snugfit.jobs.fewshot.plan import ADAPT_BATCH
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.setup import Leg
from snugfit.jobs.training.spec import Order
from snugfit.launch.launcher import Seat
from snugfit.tasks.pretraining.denoising import HiddenTokens
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.vocabulary import Vocabulary


def work(order: Order, seat: Seat) -> TrainResult:
    kit = Kit.of(order, seat)
    kit = _adapted(kit) if kit.options.adapt else kit
    return {"auto": auto.run, "setfit": setfit.run}.get(kit.method, pet.run)(kit)


def _adapted(kit: Kit) -> Kit:
    """With a masked LM that has been trained on the pool. So has the student, if it is that one."""
    stock, seed = kit.cloze.tokenizer.stock, kit.seed("adapt")

    def fit(leg: Leg) -> None:
        store, vocabulary = kit.texts("adapt", kit.cloze), Vocabulary.of(stock)

        def batch(step: int) -> Examples:
            examples = store.take(rows_at(step, len(store), ADAPT_BATCH, seed))
            keys = row_keys(kit.seed("adapt", step), np.arange(len(examples)))
            return Masking(vocabulary).apply(examples, keys)

        log.info(f"Adapting {kit.cloze.folder.name} to the pool, on {leg.where}")
        lr = defaults.fine_tuning_lr(leg.model.stock.config)
        kit.fit(leg, HiddenTokens(vocabulary), batch, kit.options.adapt, lr, seed)

    folder = kit.stages.trained("adapt", kit.masked_lm, fit, stock)()
    cloze = kit.cloze._replace(folder=replace(folder, name=kit.cloze.folder.name))
    return replace(kit, cloze=cloze, student=cloze if kit.student is kit.cloze else kit.student)
