"""The peer: the `setfit` package with the settings of its paper, and its own for the rest.

Trains on a CSV file of text and label, saves the model, and prints one JSON object. Scoring is
timed apart.
"""

import argparse
import json
import tempfile
import time

from datasets import load_dataset
from setfit import SetFitModel, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    train = load_dataset("csv", data_files=args.train, keep_default_na=False)["train"]
    model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    with tempfile.TemporaryDirectory() as out:
        # The package's default is every pair, which for 385 rows is nine times as many.
        settings = TrainingArguments(
            out, num_iterations=20, seed=args.seed, save_strategy="no", report_to="none"
        )
        Trainer(model=model, args=settings, train_dataset=train).train()
        model.save_pretrained(out)
    started = time.perf_counter()
    test = load_dataset("csv", data_files=args.test, keep_default_na=False)["train"]
    predicted = model.predict(list(test["text"]), as_numpy=True)
    accuracy = float((predicted == list(test["label"])).mean())
    print(json.dumps({"accuracy": accuracy, "scoring_seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
