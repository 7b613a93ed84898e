"""The experts that a sentence encoder gives the `auto` method."""

from collections.abc import Callable, Sequence

from snugfit.core.examples import Indices
from snugfit.tasks.fewshot.experts import Features, Matrix, anchored, centred, unit

SIMILARITY = "similarity"
Embed = Callable[[list[tuple[str, ...]]], Matrix]


def embedding_experts(vectors: Matrix, names: Sequence[Sequence[str]], embed: Embed) -> Features:
    """Return the rows' embeddings as a view and, given names, their similarity to each name."""
    vectors = unit(vectors)
    views = {"embedding": unit(centred(vectors))}
    if not names:
        return views, {}
    phrases = [" or ".join(own) for own in names]
    texts = [(text,) for phrase in phrases for text in (phrase, f"This is about {phrase}.")]
    named = unit(embed(list(texts))).reshape(len(names), 2, -1)
    return views, {"name embedding": vectors @ unit(named.mean(1)).T}


def similarity_experts(firsts: Matrix, seconds: Matrix, classes: Indices) -> Features:
    """Return the cosine between the embeddings of each pair's two texts, as a view."""
    cosines = (unit(firsts) * unit(seconds)).sum(1, keepdims=True)
    return {SIMILARITY: anchored(cosines, classes)}, {}
