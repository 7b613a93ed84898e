"""`--model auto`: the start that suits the task, the language, the data's size and the device."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from snugfit.core.console import log
from snugfit.core.errors import UserError, first_line
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.language import is_english
from snugfit.data.dataset.pool import spread_sample
from snugfit.jobs.options import ModelOptions
from snugfit.launch.launcher import Launcher
from snugfit.models.hub import ModelFolder, OfflineError, is_cached, locate
from snugfit.models.starts import (
    INFERENCE,
    MASKED_LM,
    QUESTIONS,
    RELEVANCE,
    SIMILARITY,
    TEXT_TO_TEXT,
    Start,
    ranked,
)
from snugfit.tasks.registry import TASKS

# What a start should have been trained on, the best first.
_WANTED = {
    "single texts": (SIMILARITY, INFERENCE, MASKED_LM),
    "pairs": (INFERENCE, SIMILARITY, MASKED_LM),
    "very many pairs": (SIMILARITY, INFERENCE, MASKED_LM),  # for a CPU: it takes half the time
    "tags": (MASKED_LM, INFERENCE, SIMILARITY),
    "answers": (QUESTIONS, MASKED_LM, SIMILARITY),
    "written text": (TEXT_TO_TEXT,),
    "embeddings": (SIMILARITY,),
    "reranking": (RELEVANCE, SIMILARITY),
}
_KINDS = {"tag": "tags", "qa": "answers", "seq2seq": "written text"}  # by head
_SEARCH_KINDS = {"embed": "embeddings", "rank": "reranking"}  # by task
_MANY_PAIRS = 100_000
_MOST_ROWS_FOR_LARGE = 2_000_000
_LANGUAGE_ROWS, _LANGUAGE_REACH = 1000, 100_000  # a sample of so many, among the first so many


class Need(NamedTuple):
    """The facts that the choice of a start depends on."""

    kind: str  # a key of _WANTED
    is_english: bool
    rows: int
    has_gpu: bool
    most_cost: float | None = None  # of a student; see `Start.cost`

    @property
    def ranking(self) -> list[Start]:
        is_large = self.has_gpu and self.rows <= _MOST_ROWS_FOR_LARGE
        starts, most = ranked(_WANTED[self.kind], self.is_english, is_large), self.most_cost
        if most is None:
            return starts
        return sorted(
            starts, key=lambda x: (x.is_multilingual == self.is_english, max(x.cost, most))
        )

    def rivals(self, chosen: str) -> list[Start]:
        """List the other starts for this language. The large come first: they may be far better."""
        fitting = (start for start in self.ranking if start.is_multilingual != self.is_english)
        return sorted((x for x in fitting if x.name != chosen), key=lambda x: not x.is_large)

    def __str__(self) -> str:
        language = "English" if self.is_english else "not only English"
        use = "in a student" if self.most_cost else "on a GPU" if self.has_gpu else "on a CPU"
        return f"{self.kind} ({self.rows:,} rows, {language}) {use}"


def has_gpu(options: ModelOptions, launcher: Launcher) -> bool:
    """Return whether the workers train on a CUDA device."""
    return options.device != "cpu" and bool(launcher.run_on_one(partial(_is_cuda, options.device)))


def _is_cuda(device: str) -> bool:
    from snugfit.engine.device import choose_device

    return choose_device(device, "fp32", None, training=False).where.type == "cuda"


def need_of(rows: Labelled, has_gpu: bool) -> Need:
    kind = "pairs" if len(rows.source.columns.text) > 1 else "single texts"
    kind = _SEARCH_KINDS.get(rows.source.task) or _KINDS.get(TASKS[rows.source.task].head, kind)
    if kind == "pairs" and len(rows) > _MANY_PAIRS and not has_gpu:
        kind = "very many pairs"
    reach = min(len(rows), _LANGUAGE_REACH)
    sample = spread_sample(islice(rows, reach), reach, _LANGUAGE_ROWS, seed=0)
    return Need(kind, is_english(sample), len(rows), has_gpu)


def choose_start(need: Need) -> ModelFolder:
    """Locate the most suitable start that can be had, and say which it is and why."""
    for start, folder in obtainable(need.ranking):
        rank = "" if start == need.ranking[0] else "the best at hand "
        log.info(f"Starting from {start}, {rank}for {need}")
        return folder
    raise UserError(
        f"No model to start from is cached, and {need.ranking[0].name} cannot be downloaded.\n"
        "Check the network and the free disk space; or copy a model here and pass its folder as "
        "--model."
    )


def obtainable(starts: Iterable[Start]) -> Iterator[tuple[Start, ModelFolder]]:
    """Yield the starts that are cached or can be downloaded, and warn of the others."""
    is_offline = False
    for start in starts:
        if is_offline and not is_cached(start.name):
            continue
        try:
            yield start, locate(start.name)
        except OfflineError as error:
            is_offline = True
            cause = first_line(error.__cause__ or error)
            log.warning(f"Cannot download {start.name} ({cause}), so only cached models are tried.")
        except UserError:
            log.warning(f"The hub refuses to send {start.name}, so it is left out.")
