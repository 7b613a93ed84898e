"""The table of routes, and the OpenAPI description that follows from it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter

import snugfit
from snugfit.jobs.serving import embedding_routes as embedding
from snugfit.jobs.serving import general_routes as general
from snugfit.jobs.serving import label_studio
from snugfit.jobs.serving import score_routes as score
from snugfit.jobs.serving import text_routes as text
from snugfit.jobs.serving.bodies import Body
from snugfit.jobs.serving.errors import Error, OpenAIError
from snugfit.jobs.serving.model import Call


@dataclass(frozen=True)
class Route:
    """A handler, whose annotations give the body and the reply. One with no `body` is a GET.

    Attributes:
        tasks: Those whose models have it; if empty, all.
        is_public: Whether it is answered without the API key.
    """

    paths: tuple[str, ...]
    handler: Callable[..., Coroutine[Any, Any, Any]]
    tasks: Collection[str] = ()
    status: int = 200
    is_public: bool = False
    is_openai: bool = False

    @cached_property
    def body(self) -> type[Body] | None:
        return self.handler.__annotations__.get("body")

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"

    def serves(self, task: str) -> bool:
        return not self.tasks or task in self.tasks


_ROOT = "/", "/invocations"
_OWN = *_ROOT, "/predict"
_SCORED, _ANNOTATED = ("classify", "multilabel", "regress"), ("classify", "multilabel", "tag")
ROUTES = [
    Route(("/predict",), score.classify, (*_SCORED, "rank")),
    Route(_ROOT, score.classify_each, _SCORED),
    Route(_ROOT, score.rerank, ["rank"]),
    Route(("/rerank",), score.rerank, ["rank", "regress"]),
    Route(_OWN, text.tag, ["tag"]),
    Route(_OWN, text.answer, ["qa"]),
    Route(_OWN, text.generate, ["seq2seq"]),
    Route(_OWN, text.fill, ["fill-mask"]),
    Route(_ROOT, embedding.embed_or_compare, ["embed"]),
    Route(("/embed",), embedding.embed, ["embed"]),
    Route(("/similarity",), embedding.similarity, ["embed"]),
    Route(("/v1/embeddings", "/embeddings"), embedding.embed_for_openai, ["embed"], is_openai=True),
    Route(("/predictions",), general.predict),
    Route(("/tokenize",), general.tokenize),
    Route(("/info",), general.info),
    Route(("/health", "/ping"), general.health, is_public=True),
    Route(
        ("/label-studio", "/label-studio/health"), label_studio.health, _ANNOTATED, is_public=True
    ),
    Route(("/label-studio/setup",), label_studio.setup, _ANNOTATED),
    Route(("/label-studio/predict",), label_studio.predict, _ANNOTATED),
    Route(("/label-studio/webhook",), label_studio.webhook, _ANNOTATED, status=201),
]


def openapi(task: str, has_key: bool) -> dict[str, Any]:
    """Describe the routes of a model for this task."""
    routes = [route for route in ROUTES if route.serves(task)]
    kinds = {kind for route in routes for kind in route.handler.__annotations__.values()}
    kinds = (kinds | {Error, OpenAIError}) - {Call}
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[kind, "validation"]}}}

    paths: dict[str, Any] = defaultdict(dict)
    for route in routes:
        needs_key = has_key and not route.is_public
        errors = [401] * needs_key + [400, 408, 413, 422, 424, 429] * bool(route.body)
        replies = dict.fromkeys(errors, OpenAIError if route.is_openai else Error)
        replies = {route.status: route.handler.__annotations__["return"], **replies}
        operation: dict[str, Any] = {
            "summary": inspect.getdoc(route.handler),
            "security": [{"key": []}] * needs_key,
            "responses": {
                status: {"description": HTTPStatus(status).phrase, **content(kind)}
                for status, kind in replies.items()
            },
        }
        if route.body:
            operation["requestBody"] = {"required": True, **content(route.body)}
        for path in route.paths:
            paths[path][route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "snugfit", "version": snugfit.__version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
