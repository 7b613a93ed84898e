"""The loaded model behind its batchers, and one request's use of it."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from snugfit.core.files import fingerprint
from snugfit.data.schema.rows import Row, as_pair
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.inference.answering import answering_for
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.inference.scoring import Chunk
from snugfit.jobs.options import ServeOptions
from snugfit.jobs.serving.batcher import Batcher
from snugfit.jobs.serving.bodies import Truncation
from snugfit.jobs.serving.errors import Refusal, too_many
from snugfit.jobs.serving.metrics import Metrics

# Maps what `ModelInfo.load` gives, and the rows of several requests, to a result for each row.
Compute = Callable[[Any, list[Row]], Any]


def predictions(runner: Any, rows: list[Row]) -> Any:
    """Compute what `predict` gives."""
    return runner(Chunk(rows, 0))[0]


def outputs(runner: Any, rows: list[Row]) -> Any:
    """Compute vectors or logits."""
    return runner(Chunk(rows, 0, "outputs"))[0]


class ServedModel:
    """A model, loaded as `predict` loads it.

    Attributes:
        runner: A `ModelRunner`; or for a model that is only pre-trained, a `Pretrained`.
        answering: What the server's flags make a classifier add or hold back, if anything.
        task: The task's name; "fill-mask" for the latter.
        labels: Its labels; for a single score, the name that `transformers` gives it.
        version: Changes when the model's files do.
        reads_whole: Whether it reads a long text in windows. A long question is still cut.
    """

    def __init__(self, trained: ModelInfo, options: ServeOptions) -> None:
        self.trained, self.options, self.metrics = trained, options, Metrics()
        self.answering = answering_for(trained, options)
        # Long requests have a thread of their own, so that none holds up the short ones.
        self._short, self._long = (
            Batcher(options.max_batch_tokens, self.metrics.observe_batch) for _ in range(2)
        )
        # Each thread that calls torch gets OpenMP threads of its own, and with more of those than
        # cores they sleep between operations. So the main thread never does.
        self.runner = self._short.call(partial(trained.load, answering=self.answering), options)
        self.name, self.task = trained.folder.name, trained.task or "fill-mask"
        self.labels = trained.labels or ("LABEL_0",) * (self.task in ("regress", "rank"))
        self.tokenizer: Tokenizer = self.runner.tokenizer
        task, _, self.where = self.runner.info
        self.reads_whole = self.task in ("tag", "qa") or getattr(task, "overlap", None) is not None
        stats = [(trained.folder.path / name).stat() for name in trained.folder.files()]
        self.version = fingerprint([(each.st_size, each.st_mtime_ns) for each in stats])[:8]

    def warm_up(self) -> None:
        """Do now what only a first batch does: compiling kernels and opening sessions."""
        first = "" if self.trained.task else "[MASK]"
        texts = [(first + " a" * words,) * (self.trained.texts or 1) for words in (20, 30)]
        self._short.call(predictions, self.runner, [Row(each, None, 0, 1) for each in texts])

    def batcher_for(self, characters: int) -> Batcher:
        return self._long if characters > self.options.max_batch_tokens else self._short

    @cached_property
    def from_other_side(self) -> Tokenizer:
        """The tokenizer that cuts a long text at the other end."""
        usual = self.tokenizer
        if self.trained.is_cloze or not (self.trained.task and usual.hf_tokenizer.is_fast):
            raise Refusal(422, "This model cannot cut that end. Leave `truncation_direction` out.")
        side = "left" if usual.side == "right" else "right"
        return Tokenizer(usual.hf_tokenizer, usual.max_length, side)


@dataclass
class Job:
    """A request's rows, with all that decides how they are run.

    Attributes:
        truncation: None if the rows are only tokenized, so that none is cut.
        settings: The fields of the task that the request overrides.
    """

    model: ServedModel
    compute: Compute
    rows: list[Row]
    truncation: Truncation | None
    settings: dict[str, Any]
    # Not a `cached_property`, whose one lock in Python 3.11 would have short jobs wait for long.
    _sizes: list[tuple[int, bool]] = field(default_factory=list)

    @property
    def kind(self) -> Hashable:
        return self.compute, self._is_from_other_side, *self.settings.items()

    @property
    def _is_from_other_side(self) -> bool:
        side = self.truncation.truncation_direction if self.truncation else None
        return side is not None and side.lower() != self.model.tokenizer.side

    def _measure(self, row: Row) -> tuple[int, bool]:
        """Return how many tokens the model reads of a row, and whether it is cut."""
        model, tokenizer, limit = self.model, self.model.tokenizer, self.model.tokenizer.max_length
        if self.truncation and model.trained.is_cloze:
            filled = model.runner.task.encode([row], tokenizer)
            return len(filled["tokens"].values), bool(filled["cut"].values[0])
        prefix = model.runner.task.prefix if model.task == "seq2seq" else ""
        first, *rest = as_pair(row.texts)
        ids = tokenizer.encode_phrases([prefix + first, *rest], after_space=False)
        special = (tokenizer.pair_template if rest else tokenizer.template).size
        length = sum(map(len, ids)) + special
        if self.truncation and not model.reads_whole:
            return min(length, limit), length > limit
        is_long_question = model.task == "qa" and len(ids[0]) > (limit - special) // 2
        return length, bool(rest) and is_long_question and length > limit

    @property
    def cut(self) -> list[Row]:
        return [row for row, (_, is_cut) in zip(self.rows, self._sizes, strict=True) if is_cut]

    def count_tokens(self) -> int:
        """Count the tokens that the model reads, and refuse a request that is past a limit."""
        self._sizes = self._sizes or list(map(self._measure, self.rows))
        if self.truncation and self.truncation.truncate is False and (cut := self.cut):
            raise Refusal(
                422,
                f"Input {cut[0].number} is too long for the model, which takes "
                f"{self.model.tokenizer.max_length:,} tokens. Shorten it, or allow `truncate`.",
            )
        tokens, most = sum(n for n, _ in self._sizes), self.model.options.max_request_tokens
        if tokens > most:
            raise too_many(tokens, "tokens", most, "--max-request-tokens")
        return tokens

    def run(self, rows: list[Row]) -> Sequence[Any]:
        runner = self.model.runner
        if self.settings:
            runner = replace(runner, task=runner.task.replace(**self.settings))
        if self._is_from_other_side:
            runner = replace(runner, tokenizer=self.model.from_other_side)
        is_export = self.model.trained.export is not None
        with nullcontext() if is_export else import_module("torch").inference_mode():
            return self.compute(runner, rows)


@dataclass
class Call:
    """One request's access to the model, and what it has used."""

    model: ServedModel
    tokens: int = 0
    truncated: int = 0

    async def run(
        self,
        compute: Compute,
        rows: list[Row],
        truncation: Truncation | None,
        **settings: Any,
    ) -> Any:
        """Return `compute`'s results for these rows, which may share a batch with others'."""
        # A query is read once with each passage, so there may be more to read than was sent.
        characters = sum(len(text) for row in rows for text in row.texts)
        if characters > (most := self.model.options.max_body_bytes):
            raise too_many(characters, "characters", most, "--max-body-bytes")
        given = {name: value for name, value in settings.items() if value is not None}
        job = Job(self.model, compute, rows, truncation, given)
        results = await asyncio.wrap_future(self.model.batcher_for(characters).submit(job))
        self.tokens += job.count_tokens()
        self.truncated += len(job.cut)
        return results
