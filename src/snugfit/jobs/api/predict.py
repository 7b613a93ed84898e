"""`snugfit predict` and `snugfit.load`."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted, flag, listed, quoted
from snugfit.data.dataset.source import Source, open_source
from snugfit.data.dataset.splits import scoring_split
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.files.hints import Hints
from snugfit.data.schema.cells import cell_text, is_missing
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import MISSING, Row
from snugfit.data.schema.search_columns import QUERY_NAMES
from snugfit.jobs.inference.answering import answering_for
from snugfit.jobs.inference.corpus_search import open_corpus, parse_with_corpus, search_corpus
from snugfit.jobs.inference.model_info import ModelInfo, find_trained
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.inference.spread import scorer_for
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import AnswerOptions, LoadOptions, PredictOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.tasks.registry import TASKS

# One text; the two of a pair; a sentence's words; or {"question": ..., "context": ...}.
Text = str | Sequence[str] | Mapping[str, str]


class Predictor:
    """A model, loaded once. Several threads may use it at the same time.

    Attributes:
        task: What it is trained for; None if it only fills masks.
        labels: Its labels, in the order of its logits, if it has any.
        prompts: An embedding model's prompts, by name.
    """

    def __init__(self, trained: ModelInfo, options: AnswerOptions) -> None:
        self.task, self.labels = trained.task, trained.labels
        self.prompts: dict[str, str] = trained.decoding.get("prompts", {})
        answering = answering_for(trained, options)
        self._trained, self._model = trained, trained.load(options, answering=answering)
        self._scorer = Scorer.local(self._model)

    def predict(self, texts: str | Iterable[Text]) -> list[Any]:
        """Return a dict for each input, in order; docs/tasks.md lists the keys.

        An input is a text or a (first, second) pair. A tagger also takes a list of words, and a
        question answerer takes (question, context) or a dict with those keys. `texts` may also be
        a DataFrame or a `datasets.Dataset`. For a missing input, every value is None.
        """
        if hasattr(texts, "itertuples") or hasattr(texts, "column_names"):
            rows = _open(texts, self._trained, Columns(), Hints()).rows()
        elif isinstance(texts, Mapping):  # which would give its keys
            raise UserError(
                'Pass a list of the texts themselves, such as data["text"], not a dict.'
            )
        else:
            rows = _rows([texts] if isinstance(texts, str) else texts, self._trained)
        return [prediction for chunk in self._scorer.predict(rows) for prediction in chunk]

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> NDArray[np.float32]:
        """Return an embedding model's vectors, [texts, width].

        Args:
            prompt: The name of one of `prompts`; by default, the model's default one.
            dimensions: Cut the vectors to this width.
            normalize: True gives them unit length, after cutting. By default that is done if the
                model does it. False adds nothing to what the model does.
        """
        task = self._task_for("embed").replace(prompt=prompt)
        task = task if dimensions is None else task.replace(dimensions=(dimensions,))
        return task.finished(self._outputs(self._encodable(texts, prompt), task.width), normalize)

    def score(self, pairs: Iterable[Text], *, raw: bool = False) -> NDArray[np.float32]:
        """Return a reranker's score for each (query, passage) pair or, if `raw`, its logit."""
        task, logits = self._task_for("rank"), self._outputs(self._encodable(pairs))
        return logits if raw else task.activated(logits)

    def count_tokens(self, texts: str | Iterable[Text], *, prompt: str | None = None) -> list[int]:
        """Count each input's tokens, with the special ones and the prompt, up to the limit."""
        if not isinstance(self._model, ModelRunner):
            raise UserError(f"{self._trained.folder.name} is trained for no task.")
        rows = [row.texts for row in self._encodable(texts, prompt)]
        return self._model.tokenizer.encode(rows)["tokens"].lengths.tolist()

    def _task_for(self, name: str) -> Any:
        if self.task != name:
            raise UserError(
                f"{self._trained.folder.name} is loaded for {self.task or 'no task'}. This takes "
                f'a model for {name}; load a stock one with task="{name}".'
            )
        return self._scorer.info.task

    def _encodable(self, texts: str | Iterable[Text], prompt: str | None = None) -> Iterator[Row]:
        rows = _rows([texts] if isinstance(texts, str) else texts, self._trained)
        if self.task != "embed":
            return rows
        task = self._scorer.info.task.replace(prompt=prompt)
        return (row._replace(texts=task.prompted(row.texts[0], task.prefix)) for row in rows)

    def _outputs(self, rows: Iterable[Row], *shape: int) -> NDArray[np.float32]:
        chunks = (outputs for _, outputs in self._scorer.outputs(rows, "texts"))
        return np.concatenate([np.zeros((0, *shape), np.float32), *chunks])


@takes(AnswerOptions)
def load(path: PathLike, **options: Any) -> Predictor:
    """Load a run's folder, or the folder or hub name of any stock fine-tuned model or masked LM.

    Args:
        options: The flags of `snugfit predict` that are not about its data, such as `device`,
            `min_accuracy` or `beams`.
    """
    settings = parse(AnswerOptions, with_config(options, None))
    return Predictor(find_trained(path, settings, allow_mlm=True), settings)


@takes(PredictOptions)
def predict(
    model: PathLike, data: Data, *, config: PathLike | None = None, **options: Any
) -> list[Any]:
    """Return a dict for each row of `data`, in order. For texts, or many calls, see `load`.

    Args:
        model: A run's folder, an export, or any stock fine-tuned model or masked LM.
        data: As for `train`. It needs no labels.
        options: The flags of `snugfit predict`, such as `keep="id"`.
    """
    settings, corpus = parse_with_corpus(PredictOptions, with_config(options, config))
    chunks = predict_chunks(model, data, (), settings, corpus_rows=corpus)
    return [row for chunk in chunks for row in chunk]


def predict_chunks(
    model: PathLike,
    data: Data | None,
    inputs: Sequence[str],
    options: PredictOptions,
    out: Path | None = None,
    corpus_rows: Data | None = None,
) -> Iterator[list[Any]]:
    """Stream predictions for the rows of `data`, or else for texts from the command line.

    `out` is the file that they are for, if any. `corpus_rows` is a corpus that is in memory.
    """
    trained = find_trained(model, options, allow_mlm=True)
    extra: dict[str, Any] = {"answering": answering_for(trained, options)}
    if is_squad_file(out):
        if not (trained.task and hasattr(TASKS[trained.task].kind, "with_candidates")):
            raise UserError(f"--out {out}: only answers are written as .json. Use .jsonl.")
        extra["with_candidates"] = True
    _check_search(trained, options, out)
    rows: Iterable[Row]
    kept: Iterator[dict[str, Any]] | None = None
    if options.keep and (data is None or is_squad_file(out)):
        raise UserError("--keep copies a file's columns into .csv, .jsonl or .parquet. Drop it.")
    if data is not None:
        source = _open(data, trained, Columns(options.text), options.hints, options.keep)
        rows, kept = source.rows(), source.cells(options.keep) if options.keep else None
        extra["may_abstain"] = "is_impossible" in source.tables[0][0].columns
    else:
        size = trained.texts
        groups = [inputs[at : at + size] for at in range(0, len(inputs), size)] if size > 1 else ()
        rows = list(_rows(groups or inputs, trained))
    corpus = options.corpus and open_corpus(options, trained.columns, corpus_rows, data is None)
    reranker = _reranker(options) if options.rerank else None
    with (
        scorer_for(trained, options, **extra) as scorer,
        progress("Predicting", None, "rows") as advance,
    ):
        chunks = scorer.predict(rows)
        if corpus:
            chunks = search_corpus(scorer, rows, corpus, options.top_k, reranker)
        for chunk in chunks:
            yield chunk if kept is None else [_with_cells(next(kept), each) for each in chunk]
            advance(len(chunk))


def _check_search(trained: ModelInfo, options: PredictOptions, out: Path | None) -> None:
    for name in ("rerank", "corpus_text"):
        if getattr(options, name) and not options.corpus:
            raise UserError(f"{flag(name)} is for searching. Name the passages with --corpus FILE.")
    if len(options.dimensions) > 1:
        raise UserError("A vector is cut to one width. Give --dimensions a single number.")
    has_only_vectors = trained.task == "embed" and not (options.corpus or options.keep)
    if out and out.suffix.lower() == ".npy" and not has_only_vectors:
        raise UserError(f"--out {out}: .npy holds only embeddings. Use .jsonl, .csv or .parquet.")
    prompts = [name for name, text in trained.decoding.get("prompts", {}).items() if text]
    if prompts and not (options.prompt or options.corpus or trained.decoding["default_prompt"]):
        log.warning(f"Embedding with no prompt. Choose one with --prompt: {listed(prompts)}.")


def _reranker(options: PredictOptions) -> Scorer:
    """Load --rerank in this process, since any workers hold the embedding model."""
    own = LoadOptions(task="rank", device=options.device, allow_pickle=options.allow_pickle)
    return Scorer.local(find_trained(str(options.rerank), own).load(own))


def _open(
    data: Data, trained: ModelInfo, given: Columns, hints: Hints, kept: Sequence[str] = ()
) -> Source:
    _refuse_a_text(data)
    data, task = scoring_split(data, "test", "dev"), trained.task or "classify"
    earlier = trained.columns
    if task == "embed":  # of a file of pairs, the queries
        earlier = Columns((*earlier.text[:1], "text", *QUERY_NAMES, *earlier.text[1:2]))
    source = open_source(data, given, earlier, task=task, hints=hints, labelled=False, kept=kept)
    return replace(source, marks_missing=True)


def _with_cells(cells: dict[str, Any], prediction: dict[str, Any]) -> dict[str, Any]:
    """Add the --keep cells to a prediction, as text, so that a column has one type throughout."""
    texts = {}
    for name, cell in cells.items():
        if isinstance(cell, list | dict):
            cell = json.dumps(cell, ensure_ascii=False, default=str)
        texts[f"input_{name}" if name in prediction else name] = "" if cell is None else str(cell)
    return texts | prediction


def _refuse_a_text(data: Data) -> None:
    for path in as_paths(data) or ():
        if " " in path and not re.search(r"[/\\*]|\.\w+$", path) and not os.path.exists(path):  # noqa: PTH110
            raise UserError(f"{quoted(path)} is not a file. To give a text, put --input before it.")


def is_squad_file(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() == ".json"


def _rows(texts: Iterable[Text], trained: ModelInfo) -> Iterator[Row]:
    for number, item in enumerate(texts, 1):
        try:
            yield _row(item, number, trained)
        except ValueError as error:
            raise UserError(f"Input {number}: {error}") from None


def _row(item: Any, number: int, trained: ModelInfo) -> Row:
    id, size = "", trained.texts
    if size > 1 and trained.inputs and isinstance(item, Mapping):
        id, item = cell_text(item.get("id")), [item[k] for k in trained.inputs if k in item]
    item = item.tolist() if hasattr(item, "tolist") else item
    cells = item if isinstance(item, list | tuple) else [item]
    parts, label = tuple(map(cell_text, cells)), MISSING if any(map(is_missing, cells)) else None
    if trained.is_per_word and isinstance(item, list | tuple):
        return Row((" ".join(parts),), label, 0, number, words=parts)
    if len(parts) not in ((size,) if size else (1, 2)):
        pair = f"({', '.join(trained.inputs) or 'first, second'})"
        how = f"Give a {pair} pair, or --input twice." if size != 1 else "Give only one."
        how = how if size <= 2 else f"Give {listed(trained.columns.text)}, each after an --input."
        takes = counted(size, "text") if size else "one text or two"
        found = counted(len(parts), "text")
        raise ValueError(f"it has {found}, but the model takes {takes}. {how}")
    return Row(parts, label, 0, number, id)
