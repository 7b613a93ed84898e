"""The part of a `transformers` generation config that `search` implements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

# These change no token once sampling is off and one text of at most so many tokens is asked for.
_IRRELEVANT = {
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "max_length", "num_return_sequences", "use_cache"),
    *("pad_token_id", "bos_token_id", "transformers_version", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
}
_OFF_AT_ONE = {"encoder_repetition_penalty", "guidance_scale", "num_beam_groups"}
_REQUIRED = "decoder_start_token_id", "eos_token_id"


@dataclass(frozen=True)
class Settings:
    """A search's settings, with the names, meanings and defaults of `GenerationConfig`."""

    decoder_start_token_id: int
    eos_token_id: int | Sequence[int]
    max_new_tokens: int
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    min_length: int = 0
    min_new_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], most: int, beams: int | None) -> Self:
        """Read a generation config, in which `most` new tokens and any `beams` take precedence."""
        stated = {x.name: config[x.name] for x in fields(cls) if config.get(x.name) is not None}
        stated["max_new_tokens"], stated["num_beams"] = most, beams or stated.get("num_beams", 1)
        return cls(**stated)


def unsupported(config: Mapping[str, Any]) -> list[str]:
    """Name the entries of a generation config that `search` cannot honour, or needs and lacks."""
    known = _IRRELEVANT | {field.name for field in fields(Settings)}
    others = {k: v for k, v in config.items() if k not in known and not k.startswith("_")}
    active = [k for k, v in others.items() if (v not in (None, 1) if k in _OFF_AT_ONE else v)]
    return active + [name for name in _REQUIRED if config.get(name) is None]


def stated_limit(config: Mapping[str, Any]) -> int | None:
    """Return a generation config's limit on new tokens; None if it has only the default of 20."""
    whole = config.get("max_length") or 0
    return config.get("max_new_tokens") or (whole - 1 if whole > 20 else None)
