"""The bodies of requests. Both their checks and the OpenAPI description come from these.

A description completes the sentence "`inputs` must be ...", with which a wrong value is refused.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from snugfit.core.errors import listed, quoted
from snugfit.jobs.serving.errors import Refusal

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items make as many errors
Count = Annotated[int, Field(ge=1)]
Texts = Annotated[str | Many[str], Field(description="a string, or a list of strings")]


class Body(BaseModel):
    """Other keys are ignored, as TEI does."""

    model_config = ConfigDict(strict=True)


class Parameters(Body):
    """Hugging Face's `parameters`. Any other is refused, since it would have no effect."""

    model_config = ConfigDict(extra="forbid")


class Truncation(Body):
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class Pair(Body):
    text: str
    text_pair: str | None = None


class Question(Body):
    question: str
    context: str
    id: str = ""


class ClassificationParameters(Parameters):
    top_k: Count | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class Classification(Truncation):
    inputs: str | Pair | Many[str | Many[str] | Pair] = Field(
        description="a string, a pair of strings, or a list of one- or two-string lists"
    )
    raw_scores: bool = False
    parameters: ClassificationParameters | None = None


class TaggingParameters(Parameters):
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    ignore_labels: Many[str] | None = None


class Tagging(Truncation):
    inputs: Texts
    parameters: TaggingParameters | None = None


class AnsweringParameters(Parameters):
    top_k: Count | None = None
    max_answer_len: Annotated[Count, Field(le=1 << 16)] | None = None
    handle_impossible_answer: bool | None = None


class Answering(Truncation):
    inputs: Question | Many[Question] = Field(
        description="an object with the strings `question` and `context`, or a list of those"
    )
    parameters: AnsweringParameters | None = None


class Search(Parameters):
    """How a text is generated. The bounds keep one request from taking the server for long."""

    max_new_tokens: Annotated[Count, Field(le=512)] | None = None
    num_beams: Annotated[Count, Field(le=8)] | None = None


class GenerationParameters(Search):
    generate_parameters: Search | None = None


class Generation(Truncation):
    inputs: str | Many[str | Many[str]] = Field(
        description="a string, or a list of strings or of lists of them"
    )
    parameters: GenerationParameters | None = None
    stream: Literal[False] | None = Field(None, description="false, since a text is sent whole")


class FillingParameters(Parameters):
    top_k: Annotated[Count, Field(le=5)] | None = None


class Filling(Truncation):
    inputs: Texts
    parameters: FillingParameters | None = None


class Predictions(Truncation):
    inputs: str | Question | Many[str | Many[str] | Question] = Field(
        description="a list of inputs: strings, lists of strings, or questions with a context"
    )


class Tokenization(Body):
    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


class Prompting(Truncation):
    prompt_name: str | None = None


class EmbeddingParameters(Prompting):
    normalize: bool = True
    dimensions: Count | None = None


class Embedding(EmbeddingParameters):
    inputs: Texts


class OpenAIEmbedding(Truncation):
    input: Texts
    model: str | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] | None = None


class Sentences(Body):
    source_sentence: str
    sentences: Many[str]


class Similarity(Body):
    inputs: Sentences
    parameters: Prompting | None = None


class EmbeddingOrSimilarity(Embedding):
    inputs: Texts | Sentences = Field(  # type: ignore[assignment]
        description="a string, a list of strings, or `source_sentence` and `sentences`"
    )
    parameters: EmbeddingParameters | None = None


class Reranking(Truncation):
    query: str
    texts: Many[str]
    raw_scores: bool = False
    return_text: bool = False


class Setup(Body):
    label_config: str | None = Field(None, alias="schema")


class AnnotationTask(Body):
    data: dict[str, Any]


class AnnotationTasks(Body):
    tasks: Many[AnnotationTask]
    label_config: str


def parse(kind: type[Body], content: bytes) -> Body:
    """Read JSON, whatever its Content-Type. Lone surrogates and deep nesting are invalid JSON."""
    try:
        return kind.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as invalid:
        first = invalid.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, first["loc"]))
    field = kind.model_fields.get(place.partition(".")[0])
    if field and field.description:
        raise Refusal(422, f"`{first['loc'][0]}` must be {field.description}.")
    if first["type"] == "extra_forbidden":
        raise Refusal(422, f"{quoted(place)} is not supported. /openapi.json lists what is.")
    keys = [each.alias or name for name, each in kind.model_fields.items() if each.is_required()]
    advice = f" Send a JSON object{f' with {listed(keys)}' if keys else ''}."
    raise Refusal(422, f"`{place}`: {first['msg']}." if place else f"{first['msg']}.{advice}")
