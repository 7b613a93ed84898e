"""The peer for scoring answers: a hand-written loop over the stock model, sorted by length."""

import json
import sys
from pathlib import Path

import torch
from task_data import in_windows
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from snugfit.tasks.metrics.answer_scores import score_answer

BATCH = 16


@torch.inference_mode()
def main(name: str, path: str) -> None:
    rows = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForQuestionAnswering.from_pretrained(name)
    windows = in_windows(
        tokenizer, *([row[key] for row in rows] for key in ("question", "context"))
    )
    order = sorted(range(len(windows["input_ids"])), key=lambda n: len(windows["input_ids"][n]))
    best = [(-float("inf"), "")] * len(rows)
    for batch in (order[at : at + BATCH] for at in range(0, len(order), BATCH)):
        inputs = {key: [windows[key][n] for n in batch] for key in tokenizer.model_input_names}
        outputs = model(**tokenizer.pad(inputs, return_tensors="pt"))
        for n, starts, ends in zip(batch, outputs.start_logits, outputs.end_logits, strict=True):
            inside = [place for place, side in enumerate(windows.sequence_ids(n)) if side == 1]
            allowed = torch.ones(len(inside), len(inside), dtype=torch.bool).triu().tril(29)
            scores = (starts[inside, None] + ends[inside]).masked_fill(~allowed, -float("inf"))
            first, last = (inside[place] for place in divmod(int(scores.argmax()), len(inside)))
            row, offsets = windows["overflow_to_sample_mapping"][n], windows["offset_mapping"][n]
            text = rows[row]["context"][offsets[first][0] : offsets[last][1]]
            best[row] = max(best[row], (float(scores.max()), text))
    f1 = [
        score_answer(text, [answer["text"] for answer in row["answers"]], False)[1]
        for (_, text), row in zip(best, rows, strict=True)
    ]
    print(json.dumps({"metrics": {"f1": sum(f1) / len(f1)}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
