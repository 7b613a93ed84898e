"""A prediction back end for Label Studio, for classes and spans. It keeps no state."""

import asyncio
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any, Self
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring
from typing_extensions import TypedDict

from snugfit.core.console import log
from snugfit.core.errors import listed
from snugfit.data.schema.tags import are_entity_tags, parts
from snugfit.jobs.serving.bodies import AnnotationTasks, Body, Setup, Truncation
from snugfit.jobs.serving.errors import Refusal
from snugfit.jobs.serving.inputs import rows_of
from snugfit.jobs.serving.model import Call, ServedModel, predictions

_MOST_CONTROLS = 100  # each is searched whole, and they may lie one inside another
_UNNAMED = "$undefined$"  # the key of a text that was imported from a .txt file


class Prediction(TypedDict):
    result: list[dict[str, Any]]
    score: float
    model_version: str


class Results(TypedDict):
    results: list[Prediction]
    model_version: str


@dataclass(frozen=True)
class Control:
    """The <Choices> or <Labels> of a labelling config that the model fills in.

    Attributes:
        keys: Where a task's data has each of the model's texts.
        labels: The project's name for each of the model's labels that it has.
    """

    name: str
    to_name: str
    keys: list[str]
    labels: dict[str, str]

    @classmethod
    def find(cls, config: str, model: ServedModel) -> Self:
        """Choose the one with most of the model's labels. No refusal quotes the config."""
        if config.count("<Choices") + config.count("<Labels") > _MOST_CONTROLS:
            raise Refusal(422, f"The labelling config has over {_MOST_CONTROLS} controls.")
        try:
            view = fromstring(config)
        except (ParseError, ValueError, LookupError):
            raise Refusal(422, "Cannot read the labelling config as plain XML.") from None
        kind, own = "Labels" if model.task == "tag" else "Choices", _labels(model)
        texts = {x.get("name"): x for x in view.iter("Text") if x.get("value", "")[:1] == "$"}
        controls = [
            (control, _matched(own, control))
            for control in view.iter(kind)
            if control.get("name") and control.get("perRegion") != "true"
            if control.get("toName", "").split(",")[0] in texts
        ]
        control, labels = max(controls, key=lambda each: len(each[1]), default=(view, {}))
        if not labels:
            raise Refusal(
                422,
                f'The labelling config needs a <{kind}> for a <Text value="$...">, with some of '
                f"the model's labels: {listed(own)}.",
            )
        to_name = control.get("toName").split(",")[0]
        read = list(texts.values()) if model.trained.texts > 1 else [texts[to_name]]
        if any(text.get("valueType") == "url" for text in read):
            raise Refusal(422, "snugfit opens no URL. Import the texts themselves.")
        keys, columns = [text.get("value")[1:] for text in read], model.trained.columns.text
        if len(keys) > 1 and set(columns) <= set(keys):
            keys = list(columns)
        return cls(control.get("name"), to_name, keys, labels)

    def texts(self, data: dict[str, Any]) -> tuple[str, ...]:
        """Return a task's texts; none if it lacks any."""
        cells = [data.get(key, _nested(data, key) or data.get(_UNNAMED)) for key in self.keys]
        are_texts = all(isinstance(cell, str | int | float) and cell != "" for cell in cells)
        return tuple(map(str, cells)) if are_texts else ()

    def regions(self, found: dict[str, Any]) -> list[dict[str, Any]]:
        """Turn what `predict` gives into a `result`, without the labels that the project lacks."""
        names = {"from_name": self.name, "to_name": self.to_name}
        if "entities" in found:
            return [
                names | {"type": "labels", "score": x["score"], "value": self._span(x)}
                for x in found["entities"]
                if x["label"] in self.labels
            ]
        scores = found.get("scores") or {found["label"]: found["score"]}
        if not (chosen := [x for x in found.get("labels", scores) if x in self.labels]):
            return []
        value = {"choices": [self.labels[label] for label in chosen]}
        score = fmean(scores[label] for label in chosen)
        return [names | {"type": "choices", "score": score, "value": value}]

    def _span(self, entity: dict[str, Any]) -> dict[str, Any]:
        place = {key: entity[key] for key in ("start", "end", "text")}
        return place | {"labels": [self.labels[entity["label"]]]}


async def health(call: Call) -> dict[str, str]:
    """Say that the back end is up."""
    return {"status": "UP"}


async def setup(call: Call, body: Setup) -> dict[str, str]:
    """Return the model's version. A project may connect before its labelling config is ready."""
    if body.label_config:
        try:
            known = Control.find(body.label_config, call.model).labels
        except Refusal as refusal:  # Label Studio shows no error reply to its user
            _warn_once(f"A Label Studio project will get no predictions. {refusal}")
        else:
            if lacking := [label for label in _labels(call.model) if label not in known]:
                _warn_once(f"A Label Studio project has no place for the labels {listed(lacking)}.")
    return {"model_version": _version(call.model)}


async def predict(call: Call, body: AnnotationTasks) -> Results:
    """Return a prediction for each task, of any number. That of a task with no text is empty."""
    control, size = Control.find(body.label_config, call.model), call.model.options.max_inputs
    inputs = [control.texts(task.data) for task in body.tasks]
    present, found = list(filter(None, inputs)), []
    for start in range(0, len(present), size):
        # A job for each, so that the limit on tokens is a task's: Label Studio cannot send fewer.
        rows = rows_of(call.model, present[start : start + size])
        jobs = (call.run(predictions, [row], Truncation()) for row in rows)
        found += [prediction for (prediction,) in await asyncio.gather(*jobs)]
    regions, version, results = map(control.regions, found), _version(call.model), []
    for texts in inputs:
        result = next(regions) if texts else []
        score = fmean(region["score"] for region in result) if result else 0.0
        results.append(Prediction(result=result, score=score, model_version=version))
    return Results(results=results, model_version=version)


async def webhook(call: Call, body: Body) -> dict[str, str]:
    """Acknowledge an event. The server never trains."""
    return {"status": "ok"}


@lru_cache
def _warn_once(message: str) -> None:
    """Label Studio calls /setup again before every prediction."""
    log.warning(message)


def _version(model: ServedModel) -> str:
    return f"snugfit-{model.version}"


def _labels(model: ServedModel) -> list[str]:
    """Return the model's classes, or its types of entity."""
    if model.task != "tag":
        return list(model.labels)
    tags = [tag for tag in model.labels if tag != "O"]
    return list(dict.fromkeys(parts(x)[1] for x in tags)) if are_entity_tags(model.labels) else tags


def _matched(own: list[str], control: Element) -> dict[str, str]:
    """Match labels to a control's values or aliases, if need be in another case."""
    if control.get("value", "")[:1] == "$":  # each task brings its own labels
        return dict(zip(own, own, strict=True))
    names: dict[str, str] = {}
    for option in control.iter(control.tag.removesuffix("s")):
        stored = option.get("alias") or option.get("value", "")
        names |= {option.get("value", ""): stored, stored: stored}
    names = {name.casefold(): stored for name, stored in names.items()} | names
    return {x: name for x in own if (name := names.get(x) or names.get(x.casefold()))}


def _nested(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data
