"""The teacher, the student's start and the rows, checked without importing torch."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, listed
from snugfit.core.files import fingerprint
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.language import is_english
from snugfit.data.dataset.pool import Pool
from snugfit.data.files.finding import Data
from snugfit.jobs import defaults
from snugfit.jobs.distil.reading import open_rows, open_unlabeled
from snugfit.jobs.finetune.continuing import kept_by_auto
from snugfit.jobs.finetune.inputs import (
    Inputs,
    data_fingerprints,
    named_model,
    split,
    with_validation,
)
from snugfit.jobs.finetune.starts import Need, choose_start, need_of
from snugfit.jobs.inference.model_info import ModelInfo, trained_in
from snugfit.jobs.options import LoadOptions, TrainOptions
from snugfit.jobs.run_folder import RunFolder
from snugfit.models.config import depth_and_width
from snugfit.models.hub import ModelFolder, locate
from snugfit.tasks.registry import STUDENTS, refuse_foreign_options

_LEAST_SAVING = 5  # the teacher's arithmetic over that of a student that auto chooses


@dataclass(frozen=True)
class DistilInputs(Inputs):
    """The inputs of a student's run. Its labels are the teacher's, and `rows` may be empty.

    Attributes:
        pools: The unlabelled rows of the data, and those of --unlabeled.
        keeps_layers: Whether the start is a part of the teacher.
    """

    teacher: ModelInfo
    pools: list[Pool]
    keeps_layers: bool

    def sizes(self, examples: int) -> defaults.DataSizes:
        sizes = super().sizes(examples)
        knows_task = sizes.knows_task and not self.keeps_layers
        return replace(sizes, has_teacher=True, knows_task=knows_task)

    def audited(self) -> AbstractContextManager[None]:
        return super().audited() if self.rows else nullcontext()


def check_inputs(
    data: Data,
    unlabeled: Data | None,
    eval: Data | None,
    options: TrainOptions,
    folder: RunFolder | None,
) -> DistilInputs:
    """Read and check the data, and locate both models. `folder` is None for `snugfit check`."""
    earlier = folder.earlier if folder else None
    teacher = _find_teacher(options, folder)
    data, eval = with_validation(data, eval, options)
    rows, pools = open_rows(data, teacher, options)
    more = None if unlabeled is None else open_unlabeled(unlabeled, rows.source, options)
    pools += filter(None, [more])
    splitting = options if rows else replace(options, eval_share=0.0)
    rows, eval_rows, share = split(rows, eval, splitting, earlier, teacher)
    _announce(teacher, rows, pools, eval_rows)

    name, need = named_model(options, earlier), None
    is_auto = earlier.get("auto", False) if earlier else not (name or options.keep_layers)
    if options.keep_layers:
        model = teacher.folder
    elif name:
        model = _locate(name, "model", options, folder)
    else:
        need = _need(teacher, rows, pools)
        model = choose_start(need)
    if not options.keep_layers and _cost(model) > _cost(teacher.folder) / 2:
        cut = "" if _why_no_layers(teacher) else "--keep-layers N, or "
        log.warning(
            f"{model.name} is hardly smaller than the teacher. For a faster student, pass "
            f"{cut}a smaller --model."
        )
    tokenizer = locate(options.tokenizer, weights=False) if options.tokenizer else model
    # The teacher's head reads its last layer, so the first few need a new one.
    keeping = replace(options, new_head=True) if options.keep_layers else options
    fingerprints = {
        **data_fingerprints(rows.source),
        "eval": None if eval is None else eval_rows.source.fingerprint,
        "unlabeled": more.fingerprint if more else None,
        "classes": options.classes and fingerprint(rows.names),
        "teacher": fingerprint(teacher.folder.fingerprint(), teacher.decoding, teacher.export),
        "model": model.fingerprint(),
        "tokenizer": tokenizer.fingerprint(weights=False),
    }
    models = name or model.name, is_auto, need, model, tokenizer, kept_by_auto(model, rows, keeping)
    own = teacher, pools, bool(options.keep_layers)
    return DistilInputs(*models, rows, eval_rows, share, fingerprints, *own)


def _locate(name: str, option: str, options: TrainOptions, folder: RunFolder | None) -> ModelFolder:
    is_teacher = option == "teacher"
    if folder:
        return folder.starting_model(name, options, option, allow_export=is_teacher)
    return locate(name, allow_pickle=options.allow_pickle, allow_export=is_teacher)


def _find_teacher(options: TrainOptions, folder: RunFolder | None) -> ModelInfo:
    found = _locate(str(options.teacher), "teacher", options, folder)
    teacher = trained_in(found, LoadOptions(task=options.task))
    if teacher.task not in STUDENTS:
        raise UserError(
            f"{found.name} is trained for {teacher.task or 'no task'}, and --teacher takes a "
            f"model for one of {', '.join(STUDENTS)}. Leave it out, or use another."
        )
    refuse_foreign_options(teacher.task, vars(options))
    if options.class_weights != "none":
        raise UserError("A student follows its teacher, so give --class-weights to that one's run.")
    if options.keep_layers:
        _check_layers(teacher, options)
    return teacher


def _why_no_layers(teacher: ModelInfo) -> str | None:
    if teacher.export:
        return "is an export"
    return "has a decoder" if teacher.folder.config().get("is_encoder_decoder") else None


def _check_layers(teacher: ModelInfo, options: TrainOptions) -> None:
    name, config = teacher.folder.name, teacher.folder.config()
    if options.model not in (None, "auto"):
        raise UserError("--keep-layers and --model both say what the student is. Pass only one.")
    if what := _why_no_layers(teacher):
        raise UserError(f"{name} {what}, so it has no layers to keep. Name a student with --model.")
    if (options.keep_layers or 0) >= (depth := depth_and_width(config)[0]):
        raise UserError(
            f"--keep-layers {options.keep_layers} saves nothing, since {name} has "
            f"{counted(depth, 'layer')}. Choose fewer."
        )


def _need(teacher: ModelInfo, rows: Labelled, pools: list[Pool]) -> Need:
    need = need_of(rows, has_gpu=False)
    is_foreign = any(not is_english(pool.preview) for pool in pools)
    return need._replace(
        is_english=not is_foreign and (need.is_english or not rows),
        rows=need.rows + sum(pool.count for pool in pools),
        most_cost=_cost(teacher.folder) / _LEAST_SAVING,
    )


def _cost(model: ModelFolder) -> float:
    depth, width = depth_and_width(model.config())
    return depth * width**2


def _announce(teacher: ModelInfo, rows: Labelled, pools: list[Pool], eval_rows: Any) -> None:
    has_names = rows.source.schema.has_label_names
    labels = f" ({listed(teacher.labels, 4)})" if has_names else ""
    log.info(
        f"Distilling {teacher.folder.name} for {teacher.task}{labels}: "
        f"{counted(len(rows), 'labelled row')} and {sum(pool.count for pool in pools):,} "
        f"unlabelled to train on, {len(eval_rows):,} to validate on"
    )
    if not pools:
        log.info("Most of a teacher's gain comes from more texts. Add any with --unlabeled FILE.")
