"""The peer of `prepare`: `python datasets_map.py TEXT_FOLDER OUT_FOLDER TOKENIZER`."""

import json
import sys
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer


def main() -> None:
    text, out, name = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    only_ids = dict.fromkeys(
        ("add_special_tokens", "return_attention_mask", "return_token_type_ids"), False
    )
    files = sorted(map(str, Path(text).iterdir()))
    data = load_dataset("text", data_files=files, split="train", num_proc=2).map(
        lambda rows: tokenizer(rows["text"], **only_ids),
        batched=True,
        num_proc=2,
        remove_columns="text",
        cache_file_name=str(Path(out, "tokens.arrow")),
    )
    print(json.dumps({"files": [entry["filename"] for entry in data.cache_files]}))


if __name__ == "__main__":
    main()
