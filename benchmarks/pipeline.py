"""The peer of `predict`: the stock pipeline, fed batches of 32 sorted by length.

Reads a CSV file's first column, writes a JSON line for each row in order, and prints one object.
"""

import argparse
import csv
import json
from pathlib import Path

import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    with args.data.open(encoding="utf-8", newline="") as file:
        texts = [row[0] for row in csv.reader(file)][1:]
    classify = transformers.pipeline("text-classification", args.model, device="cpu")
    lengths = [len(ids) for ids in classify.tokenizer(texts)["input_ids"]]
    order = sorted(range(len(texts)), key=lengths.__getitem__)
    found = classify([texts[row] for row in order], batch_size=32, truncation=True)
    lines = (json.dumps(each) + "\n" for _, each in sorted(zip(order, found, strict=True)))
    args.out.write_text("".join(lines), encoding="utf-8")
    print(json.dumps({"rows": len(texts)}))


if __name__ == "__main__":
    main()
