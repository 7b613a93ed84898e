"""The peer: a Hugging Face Trainer script as its documentation teaches it.

Reads CSV files whose last column is the label and whose other columns are text, trains, saves the
model, and prints one JSON object.
"""

import argparse
import json
import tempfile
from typing import Any

import numpy as np
from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("--test", help="scored once, after training")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--batch-size", type=int, default=32, help="for each worker")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grouped", action="store_true", help="batch rows of similar length")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def build(args: argparse.Namespace, out: str, **settings: Any) -> Trainer:
    set_seed(args.seed)
    files = {"train": args.train} | ({"test": args.test} if args.test else {})
    data = load_dataset("csv", data_files=files, keep_default_na=False)
    *texts, label = data["train"].column_names
    ids = {name: index for index, name in enumerate(sorted(set(data["train"][label])))}
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def encode(rows: dict[str, list]) -> dict[str, list]:
        encoded = tokenizer(*(rows[column] for column in texts), truncation=True)
        return {**encoded, "labels": [ids[name] for name in rows[label]]}

    data = data.map(encode, batched=True, remove_columns=[*texts, label])
    return Trainer(
        AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(ids)),
        TrainingArguments(
            out,
            num_train_epochs=args.epochs,
            max_steps=args.max_steps,
            learning_rate=args.lr,
            warmup_steps=0.1,
            weight_decay=0.01,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            train_sampling_strategy="group_by_length" if args.grouped else "random",
            bf16=args.bf16,
            torch_compile=args.compile,
            use_cpu=True,
            seed=args.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        ),
        train_dataset=data["train"],
        eval_dataset=data.get("test"),
        data_collator=DataCollatorWithPadding(tokenizer),
        processing_class=tokenizer,
        compute_metrics=lambda p: {
            "accuracy": float(np.mean(p.predictions.argmax(-1) == p.label_ids))
        },
    )


def main() -> None:
    args = parse()
    with tempfile.TemporaryDirectory() as out:
        trainer = build(args, out)
        result = {"steps": trainer.train().global_step}
        trainer.save_model()
        if args.test:
            result["accuracy"] = trainer.evaluate()["eval_accuracy"]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
