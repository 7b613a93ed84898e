"""The model card. It is meant to be published, so it holds no text of the data and no path."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.core.errors import figure
from snugfit.models.hub import PRESETS
from snugfit.tasks.registry import TASKS
from snugfit.tasks.supervised.sequence import Pooled

_PIPELINES = {  # by head, or by pre-training objective
    **dict.fromkeys(("classify", "multilabel", "regress"), "text-classification"),
    **dict.fromkeys(("seq2seq", "span"), "text-generation"),
    "tag": "token-classification",
    "qa": "question-answering",
    "embed": "sentence-similarity",
}
_SEARCH_CLASSES = {"embed": "SentenceTransformer", "rank": "CrossEncoder"}  # by task
_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForSeq2SeqLM",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
}


def write_card(path: Path, manifest: Mapping[str, Any], result: Mapping[str, Any]) -> None:
    is_cloze = "pattern" in manifest.get("decoding", {})
    head = TASKS[result["task"]].head if result["task"] in TASKS else result["task"]
    pipeline = "fill-mask" if is_cloze else _PIPELINES.get(head, "fill-mask")
    pipeline = "text-ranking" if result["task"] == "rank" else pipeline
    library = "sentence-transformers" if result["task"] in _SEARCH_CLASSES else "transformers"
    facts = {"library_name": library, "pipeline_tag": pipeline, "tags": ["snugfit"]}
    if base := _base_model(manifest):
        facts["base_model"] = base
    scores = [f"| {name} | {figure(value)} |" for name, value in result["metrics"].items()]
    if scores:
        caption = f"On {result['eval_rows']:,} validation rows:"
        scores = [caption, "", "| Metric | Value |", "|---|---|", *scores, ""]
    teacher = manifest["options"].get("teacher")
    taught = (
        f" labelled by {teacher if manifest['teacher_revision'] else 'a teacher'}"
        if teacher
        else ""
    )
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in facts.items()),  # JSON is YAML
        "---",
        "",
        f"# A model for `{result['task']}`",
        "",
        f"Trained {f'from {base} ' if base else ''}with snugfit {manifest['versions']['snugfit']}: "
        f"{result['steps']:,} steps, on {result['rows']:,} rows{taught}.",
        "",
        *scores,
        "```python",
        *_loading(result["task"], pipeline),
        "```",
        *_long_texts(manifest, result["task"]),
    ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _loading(task: str, pipeline: str) -> list[str]:
    if kind := _SEARCH_CLASSES.get(task):
        return [f"from sentence_transformers import {kind}", "", f'model = {kind}("THIS_FOLDER")']
    return [
        f"from transformers import {_CLASSES[pipeline]}, AutoTokenizer",
        "",
        f'model = {_CLASSES[pipeline]}.from_pretrained("THIS_FOLDER")',
        'tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")',
    ]


def _long_texts(manifest: Mapping[str, Any], task: str) -> list[str]:
    """Say how snugfit and a stock pipeline differ, if the model reads long texts in windows."""
    overlap = manifest.get("decoding", {}).get("overlap")
    if overlap is None or not issubclass(kind := TASKS[task].kind, Pooled):
        return []
    length = manifest["settings"]["max_length"]
    shared = f" that share {overlap:,} tokens" if overlap else ""
    return [
        "",
        "## Long texts",
        "",
        f"snugfit reads a text of more than {length:,} tokens whole, in windows of that length"
        f"{shared}, and takes {kind.pooling}.",
        "",
        "A stock `transformers` pipeline does not. With `truncation=True` it cuts the text to "
        f"{length:,} tokens, so its result may differ. Without that it passes the whole text in "
        "one piece, which fails if the model has too few positions. On shorter texts the two "
        "compute the same logits.",
    ]


def _base_model(manifest: Mapping[str, Any]) -> str | None:
    """Return the starting model's name if it is on the Hub, which refuses any other name."""
    if manifest.get("auto"):
        return str(manifest["settings"]["model"])
    option = "student" if manifest["options"].get("student") else "model"
    name = manifest["options"].get(option)
    return PRESETS.get(name, name) if manifest.get(f"{option}_revision") else None
