"""BLEU from sacrebleu and ROUGE from rouge-score, as sums that merge."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import regex

from snugfit.tasks.metrics.row_scores import RowScores
from snugfit.tasks.task import MetricState

_ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.VERSION1)


class _Words:
    """A ROUGE tokenizer for any script. On ASCII it equals rouge-score's, which drops the rest."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


def text_metric_state(texts: Sequence[str], references: Sequence[Sequence[str]]) -> MetricState:
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics.bleu import BLEU

    columns = [list(column) for column in zip_longest(*references)]
    bleu = BLEU(force=True).corpus_score(texts, columns)
    rouge = RougeScorer(list(_ROUGE.values()), tokenizer=_Words())
    best = [rouge.score_multi(*each) for each in zip(references, texts, strict=True)]
    return {
        "texts": len(texts),
        "bleu": np.array([*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]),
        **{name: sum(scores[key].fmeasure for scores in best) for name, key in _ROUGE.items()},
        "by_row": RowScores.of("rouge_l", [scores["rougeL"].fmeasure for scores in best]),
    }


def text_metrics(state: MetricState) -> dict[str, float]:
    """Compute corpus BLEU against all references, and mean ROUGE F1 against each text's best."""
    from sacrebleu.metrics.bleu import BLEU

    *grams, length, reference_length = state["bleu"].tolist()
    bleu = BLEU.compute_bleu(grams[:4], grams[4:], length, reference_length, smooth_method="exp")
    rouge = {name: float(state[name] / state["texts"]) for name in _ROUGE}
    return {"bleu": min(bleu.score / 100, 1.0), **rouge}
