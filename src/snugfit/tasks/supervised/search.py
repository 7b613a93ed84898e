"""What the two search tasks share: they are scored by query, not by row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics import ranking
from snugfit.tasks.supervised.sequence import encode_texts
from snugfit.tasks.task import MetricState, Run, Supervised


@dataclass(frozen=True)
class Search(Supervised):
    """A task whose metric state comes from `jobs/inference/search_scores.py`.

    A query's passages may be anywhere in the data, so no chunk of rows can be scored alone.
    """

    labels: tuple[str, ...]
    metric: str = "ndcg_10"

    choices: ClassVar[tuple[str, ...]] = (*ranking.NAMES, "spearman")

    def read(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> NDArray[Any]:
        return run(encode_texts(rows, tokenizer)).values

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        raise NotImplementedError

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Average over the queries that have a relevant passage. Scores are also correlated."""
        queries = max(state["queries"], 1)
        means = {name: total / queries for name, total in state["sums"].items()}
        correlations = state["pairs"].correlations() if "pairs" in state else {}
        loss = {"loss": state["loss"] / queries}
        return dict.fromkeys(ranking.NAMES, 0.0) | means | correlations | loss
