"""How many changed labels `snugfit review` finds, against cleanlab on the same vectors.

5% of a training file's rows get a wrong label. Each side ranks all rows, and is scored by the share
of changed rows among as many of its first. cleanlab gets out-of-fold probabilities from
scikit-learn's logistic regression, at the penalty that does best. It is shown with its default
score, and with the best of its scores for each kind of wrong label.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from cleanlab import multilabel_classification, rank, token_classification
from measure import DATA, download_model, snugfit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

from snugfit.data.dataset.source import open_source
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.data.schema.tags import entities, tags_of, type_of
from snugfit.jobs.labelling.features import load_encoder, vectors_of
from snugfit.jobs.options import ModelOptions
from snugfit.models.hub import locate

SHARE = 0.05
PENALTIES = 10, 100, 1000  # on vectors of unit variance
# The file, its task, the rows that are taken from it, and the model that review starts from.
SETS = {
    "banking77": ("banking77/train.csv", "classify", None, "fast"),
    "ag_news": ("ag_news/train_part_10k.tsv", "classify", 2000, "fast"),
    "goemotions": ("goemotions/train.tsv", "multilabel", 4000, "fast"),
    "wnut17": ("wnut17/wnut17train.conll", "tag", 1500, "distilbert/distilroberta-base"),
}


def changed(rows: list[Row], task: str, vectors: Any, noise: str, seed: int) -> dict[int, Any]:
    """Choose rows, and a wrong label for each. A similar class has the nearest mean vector."""
    rng = np.random.default_rng(seed)
    able = [n for n, row in enumerate(rows) if task != "tag" or entities(row.label)]
    chosen = rng.choice(able, round(SHARE * len(rows)), replace=False).tolist()
    labels = [[row.label] if task == "classify" else row.label for row in rows]
    names = sorted({type_of(x) if task == "tag" else x for each in labels for x in each})
    if noise == "similar":
        means = np.array([vectors[[row.label == x for row in rows]].mean(0) for x in names])
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        nearest = dict(zip(names, (means @ means.T).argsort()[:, -2], strict=True))
        return {n: names[nearest[rows[n].label]] for n in chosen}

    def wrong(label: Any) -> Any:
        found = entities(label) if task == "tag" else list(label)
        place = rng.integers(len(found))
        had = [found[place].type] if task == "tag" else found
        other = str(rng.choice([name for name in names if name not in had]))
        if task != "tag":
            found[place] = other
            return other if task == "classify" else tuple(found)
        found[place] = found[place]._replace(type=other)
        return tuple(tags_of([x for x in found if x.type != "O"], len(label), "I", "B"))

    return {n: wrong(labels[n]) for n in chosen}


def cleanlab_scores(rows: list[Row], task: str, vectors: Any) -> Iterator[Any]:
    """Yield each row's quality, for each penalty and each method, the default one first."""
    inputs = (vectors - vectors.mean(0)) / (vectors - vectors.mean(0)).std()
    names = [[row.label] if task == "classify" else row.label for row in rows]
    names = [list(map(type_of, each)) for each in names] if task == "tag" else names
    ids = {name: n for n, name in enumerate(sorted({x for each in names for x in each}))}
    labels = [[ids[name] for name in each] for each in names]
    flat, sizes = np.concatenate(labels), list(map(len, labels))
    methods = ["self_confidence", "normalized_margin", "confidence_weighted_entropy"]
    for penalty in PENALTIES:
        model = LogisticRegression(C=1 / penalty, max_iter=300, tol=1e-3)
        if task == "classify":
            found = cross_val_predict(
                model, inputs, flat, cv=StratifiedKFold(), method="predict_proba"
            )
            yield from (rank.get_label_quality_scores(flat, found, method=x) for x in methods)
        elif task == "multilabel":
            flags = np.array([[n in each for n in range(len(ids))] for each in labels])
            found = cross_val_predict(
                OneVsRestClassifier(model), inputs, flags, method="predict_proba"
            )
            score = multilabel_classification.rank.get_label_quality_scores
            for alpha in (0.8, 1.0):  # its default, and the worst label alone
                pooling = {"method": "exponential_moving_average", "alpha": alpha}
                yield score(labels, found, aggregator_kwargs=pooling)
        else:
            groups = np.repeat(np.arange(len(rows)), sizes)
            found = cross_val_predict(
                model, inputs, flat, groups=groups, cv=GroupKFold(), method="predict_proba"
            )
            split = np.split(found, np.cumsum(sizes)[:-1])
            score = token_classification.rank.get_label_quality_scores
            yield from (score(labels, split, token_score_method=x)[0] for x in methods)


def compare(name: str, noises: list[str], seeds: int, data: Path, folder: Path) -> None:
    file, task, most, model = SETS[name]
    download_model(model)
    columns = Columns(("1",), "2") if name == "goemotions" else Columns()
    source = open_source(data / file, columns, task=task)
    clean = list(source.rows())
    clean = [clean[n] for n in sorted(np.random.default_rng(0).permutation(len(clean))[:most])]
    encoder = load_encoder(locate(model), 1, task == "tag", ModelOptions())
    vectors = np.concatenate([chunk for _, chunk in vectors_of(encoder, clean)])
    for noise in noises if task == "classify" else ["random"]:
        ours, theirs, seconds, path = [], [], [], folder / f"{name}.jsonl"
        for seed in range(seeds):
            wrong = changed(clean, task, vectors, noise, seed)
            rows = [row._replace(label=wrong.get(n, row.label)) for n, row in enumerate(clean)]
            lines = (json.dumps(source.schema.write(row)[0]) + "\n" for row in rows)
            path.write_text("".join(lines), encoding="utf-8")
            run = snugfit("review", path, "--count", len(wrong))
            ours.append(fmean(row["row"] - 1 in wrong for row in run.result["rows"]))
            seconds.append(run.seconds)
            firsts = (x.argsort()[: len(wrong)] for x in cleanlab_scores(rows, task, vectors))
            theirs.append([fmean(n in wrong for n in first) for first in firsts])
        peer = np.mean(theirs, 0).reshape(len(PENALTIES), -1).max(0)
        figures = f"{fmean(ours):.3f} | {peer[0]:.3f} | {peer.max():.3f} | {fmean(seconds):.0f}"
        print(f"| {name}, {len(clean):,} rows | {noise} | {figures} |", flush=True)
    if name == "banking77":
        warm = snugfit("train", path, "--out", folder / "run", "--epochs=0", "--eval-share=0")
        print(f"| {name}, train --epochs 0 | | | | | {warm.seconds:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=" or ".join(SETS))
    parser.add_argument("--noise", nargs="+", default=["random", "similar"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    print(f"| Data | Wrong labels | snugfit | cleanlab | Its best | Seconds |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.sets:
            compare(name, args.noise, args.seeds, args.data, Path(folder))


if __name__ == "__main__":
    main()
