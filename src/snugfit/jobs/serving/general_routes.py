"""The routes that every model has."""

from typing import Any

from typing_extensions import TypedDict

import snugfit
from snugfit.data.schema.rows import Row
from snugfit.jobs.serving.bodies import Predictions, Tokenization
from snugfit.jobs.serving.embedding_routes import prompted
from snugfit.jobs.serving.errors import Refusal
from snugfit.jobs.serving.inputs import rows_of
from snugfit.jobs.serving.model import Call, ServedModel, predictions

_MOST_TO_TOKENIZE = 100_000  # characters: the reply may be 60 times as large
_DTYPES = {"int8": "int8", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Token(TypedDict):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


async def predict(call: Call, body: Predictions) -> list[dict[str, Any]]:
    """Return for each input just what `snugfit predict` prints."""
    return await call.run(predictions, rows_of(call.model, body.inputs, may_be_empty=True), body)


async def tokenize(call: Call, body: Tokenization) -> list[list[Token]]:
    """Return all of each text's tokens. Offsets count code points."""
    rows = prompted(call.model, rows_of(call.model, body.inputs, [1]), body.prompt_name)
    if sum(len(row.texts[0]) for row in rows) > _MOST_TO_TOKENIZE:
        raise Refusal(422, f"/tokenize takes {_MOST_TO_TOKENIZE:,} characters at most. Send fewer.")
    found = await call.run(_tokens, rows, None)
    return [[x for x in tokens if body.add_special_tokens or not x["special"]] for tokens in found]


async def health(call: Call) -> dict[str, str]:
    """Say that the server is up. It listens only once the model is loaded."""
    return {"status": "ok"}


async def info(call: Call) -> dict[str, Any]:
    """Describe the model and the limits, in TEI's keys and a few more."""
    model, trained, options = call.model, call.model.trained, call.model.options
    return {
        "model_id": model.name,
        "model_sha": trained.folder.revision,
        "model_dtype": next(name for ours, name in _DTYPES.items() if ours in model.where),
        "model_type": _model_type(model),
        "task": model.task,
        "labels": trained.labels,
        "texts": trained.inputs or trained.columns.text,
        "max_input_length": model.tokenizer.max_length,
        "auto_truncate": True,
        "reads_whole": model.reads_whole,
        "min_score": model.answering.min_score if model.answering else 0.0,
        "max_body_bytes": options.max_body_bytes,
        "max_client_batch_size": options.max_inputs,
        "max_request_tokens": options.max_request_tokens,
        "max_concurrent_requests": options.max_requests,
        "max_batch_tokens": options.max_batch_tokens,
        "tokenization_workers": 1,
        "version": snugfit.__version__,
    }


def _model_type(model: ServedModel) -> dict[str, Any]:
    if model.task == "embed":
        task = model.runner.task
        return {"embedding": {"pooling": "cls" if task.reads_first else "mean"}}
    labels = dict(enumerate(model.labels))
    names = {"id2label": labels, "label2id": {label: n for n, label in labels.items()}}
    return {"reranker" if model.task == "rank" else "classifier": names}


def _tokens(runner: Any, rows: list[Row]) -> list[list[Token]]:
    encodings = runner.tokenizer.encode_whole([row.texts for row in rows])
    return [
        [
            Token(id=id, text=token, special=True, start=None, stop=None)
            if is_special
            else Token(id=id, text=row.texts[0][start:stop], special=False, start=start, stop=stop)
            for id, token, is_special, (start, stop) in zip(
                each.ids, each.tokens, each.special_tokens_mask, each.offsets, strict=True
            )
        ]
        for row, each in zip(rows, encodings, strict=True)
    ]
