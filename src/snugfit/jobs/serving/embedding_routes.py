"""The routes of embedding models."""

import base64
from typing import Any, Literal

from numpy.typing import NDArray
from typing_extensions import TypedDict

from snugfit.core.errors import listed, quoted
from snugfit.data.schema.rows import Row
from snugfit.jobs.serving.bodies import (
    Embedding,
    EmbeddingOrSimilarity,
    OpenAIEmbedding,
    Prompting,
    Sentences,
    Similarity,
)
from snugfit.jobs.serving.errors import Refusal
from snugfit.jobs.serving.inputs import rows_of
from snugfit.jobs.serving.model import Call, ServedModel, outputs
from snugfit.tasks.task import rounded


class OpenAIVector(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Usage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class OpenAIVectors(TypedDict):
    object: Literal["list"]
    model: str
    data: list[OpenAIVector]
    usage: Usage


async def embed(call: Call, body: Embedding) -> list[list[float]]:
    """Return a vector for each text."""
    return _as_lists(await _vectors(call, body))


async def embed_for_openai(call: Call, body: OpenAIEmbedding) -> OpenAIVectors:
    """Return a vector of unit length for each text, as OpenAI's API does."""
    vectors = await _vectors(call, Embedding(inputs=body.input, **body.model_dump()))
    encoded: list[Any]
    if body.encoding_format == "base64":
        encoded = [base64.b64encode(x.tobytes()).decode() for x in vectors.astype("<f4")]
    else:
        encoded = _as_lists(vectors)
    data = [OpenAIVector(object="embedding", index=n, embedding=x) for n, x in enumerate(encoded)]
    usage = Usage(prompt_tokens=call.tokens, total_tokens=call.tokens)
    return OpenAIVectors(object="list", model=call.model.name, data=data, usage=usage)


async def similarity(call: Call, body: Similarity) -> list[float]:
    """Return the model's similarity of each sentence to the source."""
    if not body.inputs.sentences:
        raise Refusal(400, "`sentences` is empty.")
    given, task = body.parameters or Prompting(), call.model.runner.task
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    rows = prompted(call.model, rows_of(call.model, texts), given.prompt_name)
    vectors = task.comparable(await call.run(outputs, rows, given), task.widths[0])
    return list(map(rounded, vectors[1:] @ vectors[0]))


async def embed_or_compare(
    call: Call, body: EmbeddingOrSimilarity
) -> list[list[float]] | list[float]:
    """As /embed or, given `source_sentence` and `sentences`, as /similarity."""
    if body.parameters:
        body = body.model_copy(update=body.parameters.model_dump(exclude_unset=True))
    if isinstance(body.inputs, Sentences):
        return await similarity(call, Similarity(inputs=body.inputs, parameters=body))
    return await embed(call, body)


def prompted(model: ServedModel, rows: list[Row], name: str | None) -> list[Row]:
    """Put the named prompt, or else the model's default one, before each text."""
    prompts = model.trained.decoding.get("prompts", {})
    if name is not None and name not in prompts:
        raise Refusal(
            422, f"There is no prompt {quoted(name)}. It has: {listed(prompts) or 'none'}."
        )
    if model.task != "embed":
        return rows
    task = model.runner.task
    prefix = task.prefix if name is None else prompts[name]
    return [row._replace(texts=task.prompted(row.texts[0], prefix)) for row in rows]


async def _vectors(call: Call, body: Embedding) -> NDArray[Any]:
    """Prompts go on before the batch and widths are cut after it, so all requests can share it."""
    task = call.model.runner.task
    if body.dimensions:
        if body.dimensions > task.width:
            raise Refusal(422, f"`dimensions` must be at most {task.width:,}, the model's width.")
        task = task.replace(dimensions=(body.dimensions,))
    rows = prompted(call.model, rows_of(call.model, body.inputs), body.prompt_name)
    return task.finished(await call.run(outputs, rows, body), body.normalize)


def _as_lists(vectors: NDArray[Any]) -> list[list[float]]:
    return vectors.astype(float).round(9).tolist()
