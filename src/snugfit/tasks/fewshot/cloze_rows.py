"""The auxiliary masked-LM rows that are trained on beside a cloze's questions."""

import numpy as np

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of, positions_in
from snugfit.core.seeds import Keys, draw, shuffled_within_rows
from snugfit.tasks.fewshot.cloze import MISLEADS, RESTORES, Cloze
from snugfit.tasks.fewshot.verbalizer import fill_mask
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.vocabulary import Vocabulary

_MOST_MASKED = 0.105  # of a row, in ADAPET


def masked(examples: Examples, vocabulary: Vocabulary, keys: Keys) -> Examples:
    """Make PET's auxiliary rows: unlabelled rows in their pattern, with BERT's masking."""
    return _marked(Masking(vocabulary).apply(examples, keys), np.full(len(examples), RESTORES))


def conditioned(examples: Examples, task: Cloze, vocabulary: Vocabulary, keys: Keys) -> Examples:
    """Make ADAPET's label-conditioned rows: a random label's word filled in, and a few masks."""
    verbalizer, rows, ones = task.verbalizer, np.arange(len(examples)), np.ones(len(examples), int)
    ids, sizes = verbalizer.table(examples)
    words = draw(keys, "word", ones) % len(verbalizer.words)
    if verbalizer.other is not None:
        words[:] = 1 - verbalizer.other
    ids, sizes = ids[rows, words], sizes[rows, words]
    fills = Ragged(ids[np.arange(ids.shape[1]) < sizes[:, None]], offsets_of(sizes))
    written = fill_mask(examples, fills)

    tokens = written["tokens"]
    maskable = ~vocabulary.is_special[tokens.values]
    maskable[np.repeat(tokens.offsets[:-1], sizes) + written["positions"].values] = False
    counts = np.diff(offsets_of(maskable)[tokens.offsets])
    shares = draw(keys, "share", ones) / 2.0**63 * _MOST_MASKED
    wanted = np.maximum((shares * tokens.lengths).astype(int), 2) - 1
    order = np.flatnonzero(maskable)[shuffled_within_rows(keys, "choice", counts)]
    places = np.sort(order[positions_in(offsets_of(counts)) < np.repeat(wanted, counts)])

    inputs, offsets = tokens.values.copy(), np.searchsorted(places, tokens.offsets)
    inputs[places] = task.mask
    changed = {
        "tokens": Ragged(inputs, tokens.offsets),
        "positions": Ragged(positions_in(tokens.offsets)[places], offsets),
        "targets": Ragged(tokens.values[places], offsets),
    }
    is_true = np.array(verbalizer.owners)[words] == examples["class"].values
    return _marked(Examples(written.columns | changed), np.where(is_true, RESTORES, MISLEADS))


def _marked(examples: Examples, classes: Indices) -> Examples:
    marked = Examples(examples.columns | {"class": Ragged.from_scalars(classes.astype(np.int32))})
    return marked.take(np.flatnonzero(examples["targets"].lengths))
