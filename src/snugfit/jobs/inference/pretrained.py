"""Inference with a pre-trained model: filling masks, and scoring text."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted, quoted
from snugfit.core.examples import Examples, Indices, Ragged, positions_in
from snugfit.data.files.finding import Data
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.device import choose_device
from snugfit.engine.evaluation import evaluate, infer
from snugfit.engine.micro_batches import cut_by_tokens
from snugfit.jobs import defaults
from snugfit.jobs.inference.scoring import Chunk, RunnerInfo
from snugfit.jobs.options import EvaluateOptions, ModelOptions, TextOptions
from snugfit.jobs.preparation.pretrain_data import Text, as_corpus, find_text
from snugfit.jobs.preparation.tokenizers import open_tokenizer
from snugfit.jobs.results import EvaluateResult, Fill, Filled
from snugfit.jobs.run_folder import read_run
from snugfit.models.hub import ModelFolder
from snugfit.models.loading import load_config, load_language_model
from snugfit.tasks.metrics.row_scores import RowScores
from snugfit.tasks.metrics.uncertainty import interval
from snugfit.tasks.pretraining.denoising import Denoising
from snugfit.tasks.pretraining.objectives import Objective
from snugfit.tasks.pretraining.vocabulary import SENTINELS, Vocabulary
from snugfit.tasks.task import MetricState

MASK = re.compile(r"\[MASK\]|<mask>|\{mask\}|<extra_id_\d+>")
_MASK_OPTIONS = "whole_word", "span_length"
_CANDIDATES = 5
_TOKENS_IN_A_SPAN = 12  # the most that T5 may write, on average over a text's masks
_MOST_GENERATED = 4096  # tokens at once, each of which keeps the logits of the whole vocabulary


class _ByRow(Denoising):
    """The same task, whose metric state also has each row's part in "token_accuracy"."""

    def metric_state(self, outputs: NDArray[Any], examples: Examples) -> MetricState:
        targets = examples["targets"]
        owners = np.repeat(np.arange(len(targets)), targets.lengths)
        is_text = ~self.vocabulary.is_special[targets.values]
        columns = is_text * outputs[: len(owners), 1], is_text
        sums = (np.bincount(owners, column, len(targets)) for column in columns)
        by_row = RowScores.of("token_accuracy", next(sums), next(sums))
        return super().metric_state(outputs, examples) | {"by_row": by_row}


class Pretrained:
    def __init__(self, folder: ModelFolder, options: ModelOptions) -> None:
        where = options.device, options.precision, options.micro_batch_tokens
        self._folder, self._device = folder, choose_device(*where, training=False)
        config = load_config(folder)
        hf_tokenizer = open_tokenizer(folder, config)
        length = defaults.max_length(options.max_length, config, hf_tokenizer, 1)
        self.tokenizer = Tokenizer(hf_tokenizer, length)
        self._settings = (read_run(folder.path) or {}).get("settings", {})
        name = self._settings.get("objective", "mlm")
        amounts = {key: value for key, value in self._settings.items() if key in _MASK_OPTIONS}
        self._objective = Objective(name, Vocabulary.of(hf_tokenizer), **amounts)
        self._task = self._objective.task(config)
        self._model = load_language_model(folder, config, self._objective.has_pairs, trained=True)
        self._device.place(self._model)

    def evaluate(self, data: Data, options: EvaluateOptions) -> EvaluateResult:
        """Score a whole store or raw text as the run's validation did, with fixed masks."""
        reading = TextOptions(text=options.text, header=options.header)
        corpus = as_corpus(find_text(data), reading, self.tokenizer.hf_tokenizer, self._folder)
        length = options.max_length or self._settings["phases"][-1]["max_length"]
        source, _ = Text(corpus).sources(self._objective, max(length, 8), eval_share=0)

        def chunks() -> Iterator[Examples]:
            with progress("Evaluating", source.rows, "rows") as advance:
                for chunk in source.chunks():
                    yield chunk
                    advance(len(chunk))

        started = time.perf_counter()
        state = evaluate(self._model, _ByRow(**vars(self._task)), chunks(), self._device)
        speed = f"{corpus.tokens / (time.perf_counter() - started):,.0f} tokens a second"
        log.info(f"Scored {counted(source.rows, 'row')} on {self._device}, {speed}")
        metrics = self._task.metrics(state)
        result = EvaluateResult(task=self._objective.name, rows=source.rows, metrics=metrics)
        return result | {"metric": state["by_row"].metric, "interval": interval(state["by_row"])}

    @property
    def info(self) -> RunnerInfo:
        return RunnerInfo(None, self.tokenizer.max_length, str(self._device))

    def __call__(self, chunk: Chunk) -> tuple[list[Filled], Counter[str]]:
        """Fill each row's masks."""
        pieces = [MASK.split(" ".join(row.texts)) for row in chunk.rows]
        examples = self.tokenizer.encode([(self._with_masks(texts),) for texts in pieces])
        positions = self._find_masks(examples["tokens"], pieces, chunk.before)
        if self._objective.name == "span":
            fills = self._generate_spans(examples["tokens"], positions.lengths)
        else:
            fills = self._choose_tokens(examples, positions)
        filled = [_filled(*row) for row in zip(pieces, fills, strict=True)]
        return filled, Counter(cut=int(examples["cut"].values.sum()))

    def _with_masks(self, pieces: Sequence[str]) -> str:
        """Join the pieces with masks. Each absorbs the space before it, as a real token does."""
        span = self._objective.name == "span"
        masks = SENTINELS if span else [self.tokenizer.hf_tokenizer.mask_token] * len(pieces)
        masked = zip(pieces[:-1], masks, strict=False)
        return "".join(text.rstrip(" ") + mask for text, mask in masked) + pieces[-1]

    def _find_masks(self, tokens: Ragged, pieces: list[list[str]], before: int) -> Ragged:
        vocabulary = self._objective.vocabulary
        masks = vocabulary.sentinels if self._objective.name == "span" else [vocabulary.mask or 0]
        places = np.flatnonzero(np.isin(tokens.values, masks))
        offsets = np.searchsorted(places, tokens.offsets)
        found = Ragged(positions_in(tokens.offsets)[places], offsets)
        rows = zip(pieces, found.lengths, strict=True)
        for number, (texts, count) in enumerate(rows, before + 1):
            if len(texts) == 1:
                raise UserError(
                    f"Row {number}, {quoted(texts[0])}, has no [MASK] to fill, which is all that a "
                    "pre-trained model can do.\nTo label texts it needs a trained head: "
                    f"snugfit train DATA --model {self._folder.name} --out FOLDER"
                )
            if count != len(texts) - 1:
                raise UserError(
                    f"Row {number} has a mask past the model's limit of "
                    f"{self.tokenizer.max_length} tokens. Shorten it, or raise --max-length."
                )
        return found

    def _choose_tokens(self, examples: Examples, positions: Ragged) -> list[list[Fill]]:
        tokenizer, model = self.tokenizer.hf_tokenizer, self._model
        examples = Examples(examples.columns | {"positions": positions, "targets": positions})

        def compute(batch: Any) -> torch.Tensor:
            return model.likeliest(model(batch.inputs), len(tokenizer), _CANDIDATES)

        fills: dict[int, list[Fill]] = {}
        for rows, outputs in infer(compute, self._task, examples, self._device):
            tops = Ragged(outputs, positions.take(rows).offsets).rows()
            for row, masks in zip(rows.tolist(), tops, strict=True):
                fills[row] = [self._fill(*mask) for mask in masks.tolist()]
        return [fills[row] for row in range(len(examples))]

    def _fill(self, ids: list[float], scores: list[float]) -> Fill:
        tokens = [self.tokenizer.hf_tokenizer.decode([int(id)]).strip() for id in ids]
        candidates = zip(tokens, scores, strict=True)
        best, *others = ({"token": token, "score": round(p, 7)} for token, p in candidates)
        return Fill(token=best["token"], score=best["score"], others=others)

    def _generate_spans(self, tokens: Ragged, counts: Indices) -> list[list[Fill]]:
        """Generate T5's spans. Rows with as many masks share a batch, having the same end token."""
        vocabulary, fills = self._objective.vocabulary, dict[int, list[Fill]]()
        for count in np.unique(counts).tolist():
            # The sentinel after the last that the text has ends it as well.
            ends = [vocabulary.separator, *vocabulary.sentinels[count : count + 1]]
            most, alike = count * _TOKENS_IN_A_SPAN + 1, np.flatnonzero(counts == count)
            limit = self._device.micro_batch_tokens
            for cut in cut_by_tokens(tokens.lengths[alike] + most, min(limit, _MOST_GENERATED)):
                inputs = [row.tolist() for row in tokens.take(alike[cut]).rows()]
                spans = (self._spans(ids, count) for ids in self._model.write(inputs, most, ends))
                fills |= zip(alike[cut].tolist(), spans, strict=True)
        return [fills[row] for row in range(len(counts))]

    def _spans(self, generated: list[tuple[int, float]], count: int) -> list[Fill]:
        sentinels = self._objective.vocabulary.sentinels
        spans: dict[int, list[tuple[int, float]]] = {}
        current: list[tuple[int, float]] = []
        for id, score in generated:
            if id in sentinels:
                spans.setdefault(id, current := [])
            else:
                current.append((id, score))
        return [self._span(spans.get(sentinel, [])) for sentinel in sentinels[:count]]

    def _span(self, tokens: list[tuple[int, float]]) -> Fill:
        text = self.tokenizer.hf_tokenizer.decode([id for id, _ in tokens]).strip()
        score = float(np.prod([score for _, score in tokens])) if tokens else 0.0
        return Fill(token=text, score=round(score, 7), others=[])


def _filled(pieces: list[str], fills: list[Fill]) -> Filled:
    tokens = [fill["token"] for fill in fills] + [""]
    text = "".join(piece + token for piece, token in zip(pieces, tokens, strict=True))
    return Filled(text=text, masks=fills)
