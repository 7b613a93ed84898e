"""The peer of `predict` for written text: the stock `generate`, fed batches of 32 sorted by length.

Reads the "text" of JSON lines, writes a JSON line for each row in order, and prints one object.
"""

import argparse
import json
from pathlib import Path

import transformers

BATCH_SIZE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--beams", type=int, required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    args = parser.parse_args()
    texts = [json.loads(line)["text"] for line in args.data.read_bytes().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model)
    ids = tokenizer(texts, truncation=True, max_length=512)["input_ids"]
    order, written = sorted(range(len(ids)), key=lambda row: -len(ids[row])), {}
    for start in range(0, len(order), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
        tokens = model.generate(**batch, num_beams=args.beams, max_new_tokens=args.max_new_tokens)
        written |= zip(rows, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True)
    lines = (json.dumps({"text": written[row].strip()}) + "\n" for row in range(len(texts)))
    args.out.write_text("".join(lines), encoding="utf-8")
    print(json.dumps({"rows": len(texts)}))


if __name__ == "__main__":
    main()
