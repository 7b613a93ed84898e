"""The files that sentence-transformers keeps beside a stock model, read and written without it."""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from snugfit.core.errors import UserError, first_line, listed
from snugfit.core.files import write_json
from snugfit.models.hub import MODULES, ModelFolder

SIGMOID = "Sigmoid"
_ENCODER_CONFIG, _MODEL_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
# Each pooling mode, and its key in the older form of the config, which every reader knows.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ORDER = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
# E5 was trained with these prefixes, and says so only in its model card.
_E5 = re.compile(r"\be5-(small|base|large)(-v2|-unsupervised)?/?$", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "passage": "passage: "}
_OLD_ACTIVATION = "sbert_ce_default_activation_function"


@dataclass(frozen=True)
class SentenceModules:
    """How an encoder's states become one vector. A plain encoder gets their mean.

    Attributes:
        width: That of the final vectors.
        pooling: Modes whose results are concatenated.
        dense: The folder of each linear layer that follows.
        max_length: None if the tokenizer's limit holds.
        config: The rest: the prompts, the default one's name, and the similarity function.
    """

    width: int
    pooling: tuple[str, ...] = ("mean",)
    dense: tuple[Path, ...] = ()
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False
    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: ModelFolder) -> Self:
        stock, config = folder.config(), read_json(folder.path / _MODEL_CONFIG, {})
        width = next((stock[key] for key in ("hidden_size", "dim", "d_model") if key in stock), 0)
        if not any((config.get("prompts") or {}).values()) and _E5.search(folder.name):
            config["prompts"] = _E5_PROMPTS
        modules = read_json(folder.path / MODULES, [])
        if not modules or config.get("model_type") == "CrossEncoder":
            return cls(width, config={"prompts": config.get("prompts")})
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if not _ORDER.fullmatch(" ".join(kinds)):
            raise UserError(
                f"{folder.name} is made of {listed(kinds)}. snugfit runs a Transformer and its "
                "Pooling, then any Dense layers, and Normalize. Use another model."
            )
        pooling, *dense = (folder.path / x["path"] for x in modules[1 : 2 + kinds.count("Dense")])
        modes = _modes(folder, read_json(pooling / "config.json"), config)
        width = (
            read_json(dense[-1] / "config.json")["out_features"] if dense else width * len(modes)
        )
        encoder = read_json(folder.path / _ENCODER_CONFIG, {})
        reading = encoder.get("max_seq_length"), bool(encoder.get("do_lower_case"))
        width = min(width, config.get("truncate_dim") or width)
        return cls(width, modes, tuple(dense), "Normalize" in kinds, *reading, config)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of the embed task, and the length limit."""
        is_dot = self.config.get("similarity_fn_name") == "dot" and not self.normalize
        return {
            "width": self.width,
            "reads_first": self.pooling == ("cls",),
            "normalize": self.normalize,
            "is_dot": is_dot,
            "lowercase": self.lowercase,
            "default_prompt": self.config.get("default_prompt_name"),
            "prompts": {k: text or "" for k, text in (self.config.get("prompts") or {}).items()},
            "max_length": self.max_length,
        }

    def write(self, folder: Path, hidden_size: int, max_length: int) -> None:
        """Make the stock model in `folder` a sentence-transformers one."""
        kinds = ["Transformer", "Pooling", *["Dense"] * len(self.dense)]
        kinds += ["Normalize"] * self.normalize
        paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(kinds) if n)]
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(zip(paths, kinds, strict=True))
        ]
        (folder / MODULES).write_text(json.dumps(modules, indent=2), encoding="utf-8")
        pooling: dict[str, Any] = {key: mode in self.pooling for mode, key in _MODES.items()}
        if list(self.pooling) != [mode for mode in _MODES if mode in self.pooling]:
            pooling = {"pooling_mode": self.pooling}  # the older form has a fixed order
        (folder / paths[1]).mkdir()
        pooling = {"word_embedding_dimension": hidden_size} | pooling
        write_json(folder / paths[1] / "config.json", pooling)
        for source, path in zip(self.dense, paths[2:], strict=False):
            shutil.copytree(source, folder / path, copy_function=shutil.copyfile)
        reading = {"max_seq_length": max_length, "do_lower_case": self.lowercase}
        write_json(folder / _ENCODER_CONFIG, reading)
        prompts = self.settings["prompts"]
        if prompts.get("passage") and not prompts.get("document"):  # which encode_document reads
            prompts["document"] = prompts["passage"]
        kept = {k: v for k, v in self.config.items() if k != "__version__"}
        write_json(folder / _MODEL_CONFIG, kept | {"prompts": prompts})


def _modes(folder: ModelFolder, pooling: dict[str, Any], config: dict[str, Any]) -> tuple[str, ...]:
    named = pooling.get("pooling_mode") or [m for m, key in _MODES.items() if pooling.get(key)]
    modes = (named,) if isinstance(named, str) else tuple(named or ["mean"])
    if not set(modes) <= set(_MODES):
        raise UserError(f"{folder.name} pools by {listed(modes)}, and snugfit by {listed(_MODES)}.")
    if not pooling.get("include_prompt", True) and any((config.get("prompts") or {}).values()):
        raise UserError(
            f"{folder.name} leaves its prompts out of the pooling, which snugfit cannot. Use "
            "another model."
        )
    return modes


def read_json(path: Path, missing: Any = None) -> Any:
    """Read a module's file. Unless there is a value for when it is `missing`, it must be there."""
    if missing is not None and not path.exists():
        return missing
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} ({first_line(error)}). Save or download the model again."
        ) from error


def stated_activation(folder: ModelFolder) -> str | None:
    config = folder.config()
    stated = (
        read_json(folder.path / _MODEL_CONFIG, {}).get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get(_OLD_ACTIVATION),
    )
    return next(filter(None, stated), None)


def activation_of(folder: ModelFolder) -> str:
    """Name the module that a `CrossEncoder` applies to this model's logit."""
    name = (stated_activation(folder) or SIGMOID).rpartition(".")[2]
    if name not in (SIGMOID, "Identity", "Tanh"):
        raise UserError(f"{folder.name} ends in {name}, which snugfit lacks. Use another model.")
    return str(name)


def set_activation(config: Any) -> None:
    """Have a `CrossEncoder` apply the sigmoid to the logit of the model with this config."""
    vars(config).pop(_OLD_ACTIVATION, None)
    config.sentence_transformers = {"activation_fn": f"torch.nn.modules.activation.{SIGMOID}"}
