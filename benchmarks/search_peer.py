"""sentence-transformers' side of search.py, written as its documentation shows."""

import argparse
import csv
import json
from pathlib import Path

import numpy as np


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def embed(given: argparse.Namespace, settings: dict[str, object]) -> None:
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer(given.model, device="cpu")
    arguments = SentenceTransformerTrainingArguments(batch_sampler="no_duplicates", **settings)
    data, loss = Dataset.from_list(read(given.data)), MultipleNegativesRankingLoss(model)
    SentenceTransformerTrainer(model, arguments, data, loss=loss).train()
    model.save(str(given.out), create_model_card=False)


def rank(given: argparse.Namespace, settings: dict[str, object]) -> None:
    from datasets import Dataset
    from sentence_transformers import (
        CrossEncoder,
        CrossEncoderTrainer,
        CrossEncoderTrainingArguments,
    )
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    model = CrossEncoder(given.model, device="cpu")
    data = Dataset.from_list([row | {"label": float(row["label"])} for row in read(given.data)])
    arguments, loss = CrossEncoderTrainingArguments(**settings), BinaryCrossEntropyLoss(model)
    CrossEncoderTrainer(model, arguments, data, loss=loss).train()
    model.save(str(given.out), create_model_card=False)


def encode(given: argparse.Namespace, _: object) -> None:
    from sentence_transformers import SentenceTransformer

    texts = [row["text"] for row in read(given.data)]
    np.save(given.out, SentenceTransformer(given.model, device="cpu").encode(texts))


if __name__ == "__main__":
    works = {work.__name__: work for work in (embed, rank, encode)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lr", type=float)
    given = parser.parse_args()
    settings = {
        "output_dir": str(given.out),
        "num_train_epochs": 1,
        "per_device_train_batch_size": 32,
        "learning_rate": given.lr,
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
    }
    works[given.work](given, settings)
    print(json.dumps({}))
