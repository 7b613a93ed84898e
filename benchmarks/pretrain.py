"""`snugfit pretrain` against the Hugging Face Trainer, in fp32, from raw text to a saved model.

Run it on an otherwise idle machine. It prints a Markdown table.
"""

import argparse
import tempfile
from pathlib import Path

from measure import DATA, download_model, script, snugfit

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
# What each side is told to start from, and the steps, rows and length.
CASES = {
    "bert-base": (f"--model {BERT}", f"--model {BERT}", 12, 16, 128),
    "bert-mini": (
        f"--arch bert --size mini --tokenizer {BERT}",
        f"--model {BERT} --mini",
        100,
        16,
        128,
    ),
    "t5-small": (f"--model {T5}", f"--model {T5}", 20, 16, 128),
    "t5-small-512": (f"--model {T5}", f"--model {T5}", 12, 4, 512),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    text = args.data / "wikitext-2-raw/wiki.valid.raw"
    for name in (BERT, T5):
        download_model(name)
    print(f"| Model | Steps | snugfit | Trainer | Ratio | Our tokens, of theirs |\n{'|---' * 6}|")
    for name in args.cases:
        our_start, peer_start, steps, rows, length = CASES[name]
        same = text, "--max-steps", steps, "--batch-size", rows, "--max-length", length
        only_training = "--lr=1e-4", "--precision=fp32", "--eval-share=0", "--device=cpu"
        with tempfile.TemporaryDirectory() as out:
            command = "pretrain", *same, *our_start.split(), *only_training, "--overwrite"
            before = snugfit(*command, "--out", out)
            peer = script("trainer_lm.py", *same, *peer_start.split())
            after = snugfit(*command, "--out", out)
        seconds = (before.seconds + after.seconds) / 2
        print(
            f"| {name} | {steps} of {rows} x {length} "
            f"| {before.seconds:.0f} and {after.seconds:.0f} s, {after.peak_megabytes:,.0f} MB "
            f"| {peer.seconds:.0f} s, {peer.peak_megabytes:,.0f} MB | {peer.seconds / seconds:.2f} "
            f"| {after.result['train_tokens'] / (steps * rows * length):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
