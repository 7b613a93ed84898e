"""A stand-in for a `transformers` tokenizer, with just what `Tokenizer` and the tasks use."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import tokenizers

from snugfit.core.errors import UserError, first_line


@dataclass(frozen=True)
class BareTokenizer:
    backend_tokenizer: Any
    model_input_names: list[str]
    model_max_length: int
    split_special_tokens: bool
    truncation_side: str
    unk_token_id: int | None
    cls_token_id: int | None

    is_fast = True

    @classmethod
    def attributes_of(cls, hf_tokenizer: Any) -> dict[str, Any]:
        """Return the attributes that must be saved beside the stock tokenizer.json."""
        return {field.name: getattr(hf_tokenizer, field.name) for field in fields(cls)[1:]}

    @classmethod
    def read(cls, folder: Path, facts: dict[str, Any]) -> Self:
        path = folder / "tokenizer.json"
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)), **facts)
        except Exception as error:  # tokenizers raises nothing narrower
            raise UserError(
                f"Cannot load {path}: {first_line(error)}.\nExport it again."
            ) from error

    def num_special_tokens_to_add(self, pair: bool) -> int:
        return self.backend_tokenizer.num_special_tokens_to_add(pair)
