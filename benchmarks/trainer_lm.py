"""The peer of `pretrain`: the Hugging Face Trainer on stock models, as its examples use it.

Joins a text file's lines, cuts full rows, trains masked LM or T5's span corruption, saves the
model, and prints one JSON object.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from datasets import load_dataset

T5_TEXT_TOKENS = {128: 141, 512: 568}  # which become inputs of just those lengths


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", required=True)
    parser.add_argument("--mini", action="store_true", help="a new BERT, 4 layers of width 256")
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--max-steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, default=16)
    return parser.parse_args()


def corrupt_spans(tokenizer: Any, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    def runs(total: int, count: int) -> np.ndarray:
        cuts = np.sort(np.random.choice(total - 1, count - 1, replace=False) + 1)
        return np.diff([0, *cuts, total])

    inputs, labels = [], []
    for row in rows:
        ids = np.array(row["input_ids"])
        hidden = round(0.15 * len(ids))
        count = round(hidden / 3)
        lengths = np.stack([runs(len(ids) - hidden, count), runs(hidden, count)], 1).ravel()
        parts = np.split(ids, lengths.cumsum()[:-1])
        marks = [len(tokenizer) - 1 - span for span in range(count)]
        end = [tokenizer.eos_token_id]
        inputs.append([x for k, mark in enumerate(marks) for x in (*parts[2 * k], mark)] + end)
        labels.append([x for k, mark in enumerate(marks) for x in (mark, *parts[2 * k + 1])] + end)
    return {"input_ids": torch.tensor(inputs), "labels": torch.tensor(labels)}


def main() -> None:
    args = parse()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    size, collator = args.max_length, transformers.DataCollatorForLanguageModeling
    if "t5" in args.model:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model)
        size, collator = T5_TEXT_TOKENS[size], lambda tokenizer: partial(corrupt_spans, tokenizer)
    elif args.mini:
        shape = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
        config = transformers.BertConfig(**shape, intermediate_size=1024)
        model = transformers.BertForMaskedLM(config)
    else:
        model = transformers.AutoModelForMaskedLM.from_pretrained(args.model)

    def full_rows(lines: dict[str, list[str]]) -> dict[str, list]:
        ids = list(chain.from_iterable(tokenizer(lines["text"])["input_ids"]))
        return {"input_ids": [ids[at : at + size] for at in range(0, len(ids) - size + 1, size)]}

    data = load_dataset("text", data_files=args.text, split="train")
    with tempfile.TemporaryDirectory() as out:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                out,
                max_steps=args.max_steps,
                learning_rate=1e-4,
                warmup_steps=0.1,
                weight_decay=0.01,
                per_device_train_batch_size=args.batch_size,
                use_cpu=True,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
            train_dataset=data.map(full_rows, batched=True, remove_columns="text"),
            data_collator=collator(tokenizer),
            processing_class=tokenizer,
        )
        steps = trainer.train().global_step
        trainer.save_model()
    print(json.dumps({"steps": steps}))


if __name__ == "__main__":
    main()
