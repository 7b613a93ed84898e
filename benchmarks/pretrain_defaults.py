"""The defaults for a new model against the released ones, in held-out loss and in time.

Both sides run the same command on the same store, and are scored on the same masks. Today's code
gets a share of the steps. Times are the whole process's processor seconds, imports included.
Set OMP_NUM_THREADS=1, since idle threads spin.
"""

import argparse
import tempfile
from pathlib import Path

from measure import DATA, released, snugfit

TEXTS = {"wikitext": ["wikitext-2-raw"], "bbc": ["bbc", "--text=text", "--deduplicate"]}
CASES = "bert:tiny:400", "bert:mini:200", "t5:tiny:200", "t5:mini:100"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="ARCH:SIZE:RELEASED STEPS")
    parser.add_argument("--text", choices=TEXTS, default="wikitext")
    parser.add_argument("--tokenizer", help="By default, one of 8,192 tokens is trained.")
    parser.add_argument("--share", type=float, default=0.25, help="Of the released steps.")
    parser.add_argument("--keep", type=Path, help="An empty folder to leave the runs in.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, (text, *reading) = args.keep or Path(temporary), TEXTS[args.text]
        tokenizer = f"--tokenizer={args.tokenizer}" if args.tokenizer else "--vocab-size=8192"
        released("prepare", args.data / text, *reading, tokenizer, "--out", folder / "store")
        print(f"| Model | Code | Steps | Seconds | Loss | Token loss |\n{'|---' * 6}|")
        for case in args.cases:
            arch, size, steps = case.split(":")
            for name, run, share in (("released", released, 1), ("today", snugfit, args.share)):
                out = folder / f"{arch}-{size}-{name}"
                command = "pretrain", folder / "store", f"--arch={arch}", f"--size={size}"
                done = run(*command, f"--max-steps={round(share * int(steps))}", "--out", out)
                loss, token_loss = (done.result["metrics"][key] for key in ("loss", "token_loss"))
                print(
                    f"| {arch} {size} | {name} | {done.result['steps']} "
                    f"| {done.processor_seconds:.0f} | {loss:.3f} | {token_loss:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
