"""The pre-training report's examples: a few rows, with the predictions at their masks."""

from typing import Any

import numpy as np

from snugfit.engine.device import Device
from snugfit.engine.evaluation import forward
from snugfit.jobs.report.findings import Example, Findings, Piece
from snugfit.tasks.pretraining.denoising import Denoising
from snugfit.tasks.pretraining.objectives import ExampleSource

_ROWS, _TOKENS = 4, 160


def fills_of(
    model: Any, task: Denoising, source: ExampleSource, tokenizer: Any, device: Device
) -> Findings:
    def likeliest(batch: Any) -> Any:
        states = model.eval()(batch.inputs)
        states = states if batch.target_states is None else states[batch.target_states]
        return model.likeliest(states, len(tokenizer), 1)[:, 0, 0].long()

    def marked(guess: int, target: int) -> Piece:
        guessed, true = (tokenizer.decode([id]).strip() for id in (guess, target))
        return Piece(guessed, "right") if guess == target else Piece(guessed, "wrong", true)

    examples: list[Example] = []
    for place in np.unique(np.arange(_ROWS) * source.rows // _ROWS):
        row = source.take(np.array([place]), 0)
        tokens, targets = row["tokens"].values[:_TOKENS].tolist(), row["targets"].values.tolist()
        if not targets:
            continue
        guesses = list(map(marked, forward(likeliest, task, row, device).tolist(), targets))
        if "positions" not in row.columns:
            text = [Piece(tokenizer.decode(tokens))]
            examples.append({"Input": text, "Each next token": guesses[:_TOKENS]})
            continue
        pieces, done = [], 0
        for position, guess in zip(row["positions"].values.tolist(), guesses, strict=True):
            if position < _TOKENS:
                pieces += [Piece(f" {tokenizer.decode(tokens[done:position])} "), guess]
                done = position + 1
        examples.append({"Filled": [*pieces, Piece(f" {tokenizer.decode(tokens[done:])}")]})
    return {"examples": examples}
