"""The routes whose answer is text: entities, answers, written texts and filled masks."""

import math
from typing import Any

from typing_extensions import TypedDict

from snugfit.jobs.serving import bodies
from snugfit.jobs.serving.errors import Refusal
from snugfit.jobs.serving.inputs import one_or_each, rows_of
from snugfit.jobs.serving.model import Call, predictions


class Entity(TypedDict):
    entity_group: str
    word: str
    start: int
    end: int
    score: float


class Answer(TypedDict):
    answer: str
    start: int
    end: int
    score: float


class Written(TypedDict):
    """One text, under the key of each task that writes."""

    generated_text: str
    summary_text: str
    translation_text: str
    truncated: bool


class Fill(TypedDict):
    sequence: str
    token: int | None
    token_str: str
    score: float


async def tag(call: Call, body: bodies.Tagging) -> list[Entity] | list[list[Entity]]:
    """Find whole entities. Offsets count code points."""
    ignored = set((body.parameters and body.parameters.ignore_labels) or ())
    found = await call.run(predictions, rows_of(call.model, body.inputs), body)
    entities = [
        [
            {"entity_group": each["label"], "word": each["text"], **_span(each)}
            for each in prediction["entities"]
            if each["label"] not in ignored
        ]
        for prediction in found
    ]
    return one_or_each(body.inputs, entities)


async def answer(call: Call, body: bodies.Answering) -> Answer | list[Answer] | list[list[Answer]]:
    """Find the answer in the context or, with `top_k` over 1, the likeliest ones."""
    given, threshold = body.parameters or bodies.AnsweringParameters(), None
    if given.handle_impossible_answer is not None:
        usual = call.model.runner.task.no_answer_threshold or 0.0
        threshold = usual if given.handle_impossible_answer else math.inf
    found = await call.run(
        predictions,
        rows_of(call.model, body.inputs),
        body,
        no_answer_threshold=threshold,
        max_answer_tokens=given.max_answer_len,
        with_candidates=True,
    )
    return one_or_each(body.inputs, [_answers(each, given.top_k or 1) for each in found])


async def generate(call: Call, body: bodies.Generation) -> list[Written]:
    """Write a text for each input."""
    given = body.parameters or bodies.GenerationParameters()
    search, rows = given.generate_parameters or given, rows_of(call.model, body.inputs)
    limit, beams = (
        search.max_new_tokens or given.max_new_tokens,
        search.num_beams or given.num_beams,
    )
    return [
        Written(
            generated_text=each["text"],
            summary_text=each["text"],
            translation_text=each["text"],
            truncated=each["truncated"],
        )
        for each in await call.run(predictions, rows, body, max_new_tokens=limit, beams=beams)
    ]


async def fill(call: Call, body: bodies.Filling) -> list[Fill] | list[list[Fill]]:
    """Give the likeliest tokens for a text's mask. `token` is `token_str`'s id as a word."""
    from snugfit.jobs.inference.pretrained import MASK  # and with it, torch

    rows, fills = rows_of(call.model, body.inputs, [1]), []
    most = body.parameters.top_k if body.parameters else None
    for row, filled in zip(rows, await call.run(predictions, rows, body), strict=True):
        if len(filled["masks"]) > 1:
            raise Refusal(422, f"Input {row.number} has several masks. /predictions fills those.")
        (best,) = filled["masks"]
        before, after = MASK.split(row.texts[0])
        candidates = [best, *best["others"]][:most]
        ids = call.model.tokenizer.encode_phrases([each["token"] for each in candidates])
        fills.append(
            [
                Fill(
                    sequence=before + each["token"] + after,
                    token=own[0] if len(own) == 1 else None,
                    token_str=each["token"],
                    score=each["score"],
                )
                for each, own in zip(candidates, ids, strict=True)
            ]
        )
    return one_or_each(body.inputs, fills)


def _answers(prediction: dict[str, Any], count: int) -> Any:
    if count == 1:
        return {"answer": prediction["answer"], **_span(prediction)}
    return [
        Answer(answer=x["text"], start=x["start"], end=x["end"], score=x["probability"])
        for x in prediction["candidates"][:count]
    ]


def _span(found: dict[str, Any]) -> dict[str, Any]:
    return {key: found[key] for key in ("start", "end", "score")}
