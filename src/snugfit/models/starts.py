"""The pre-trained models that `--model auto` starts from, and their order of preference."""

from typing import NamedTuple

SIMILARITY, INFERENCE, QUESTIONS = "similarity", "inference", "questions"
MASKED_LM, TEXT_TO_TEXT, RELEVANCE = "masked words", "text to text", "relevance"


class Start(NamedTuple):
    """A starting model. Its size is named as in a config, so that it is known before a download."""

    name: str
    trained_on: str
    is_multilingual: bool
    is_cased: bool
    num_hidden_layers: int
    hidden_size: int
    megabytes: int
    licence: str

    def __str__(self) -> str:
        traits = ["multilingual"] * self.is_multilingual + ["cased"] * self.is_cased
        return f"{self.name} ({', '.join([*traits, f'trained on {self.trained_on}'])})"

    @property
    def cost(self) -> int:
        """In proportion to the arithmetic for one token."""
        return self.num_hidden_layers * self.hidden_size**2

    @property
    def is_large(self) -> bool:
        return self.num_hidden_layers >= 12 and self.hidden_size >= 768


_ST, _APACHE = "sentence-transformers/", "Apache-2.0"
# fmt: off
STARTS = (
    #     name, trained on, multilingual, cased, layers, width, MB, licence
    Start(f"{_ST}all-MiniLM-L6-v2", SIMILARITY, False, False, 6, 384, 91, _APACHE),
    Start(f"{_ST}all-mpnet-base-v2", SIMILARITY, False, False, 12, 768, 438, _APACHE),
    Start("cross-encoder/nli-deberta-v3-xsmall", INFERENCE, False, True, 12, 384, 283, _APACHE),
    Start("cross-encoder/nli-deberta-v3-base", INFERENCE, False, True, 12, 768, 738, _APACHE),
    Start("deepset/tinyroberta-squad2", QUESTIONS, False, True, 6, 768, 326, "CC-BY-4.0"),
    Start("deepset/roberta-base-squad2", QUESTIONS, False, True, 12, 768, 496, "CC-BY-4.0"),
    Start("distilbert/distilroberta-base", MASKED_LM, False, True, 6, 768, 331, _APACHE),
    Start("FacebookAI/roberta-base", MASKED_LM, False, True, 12, 768, 499, "MIT"),
    Start(f"{_ST}paraphrase-multilingual-MiniLM-L12-v2", SIMILARITY, True, True, 12, 384, 471, _APACHE),  # noqa: E501
    Start(f"{_ST}paraphrase-multilingual-mpnet-base-v2", SIMILARITY, True, True, 12, 768, 1112, _APACHE),  # noqa: E501
    Start("distilbert/distilbert-base-multilingual-cased", MASKED_LM, True, True, 6, 768, 542, _APACHE),  # noqa: E501
    Start("FacebookAI/xlm-roberta-base", MASKED_LM, True, True, 12, 768, 1116, "MIT"),
    Start("google-t5/t5-small", TEXT_TO_TEXT, False, True, 6, 512, 242, _APACHE),
    Start("google/flan-t5-base", TEXT_TO_TEXT, False, True, 12, 768, 990, _APACHE),
    Start("cross-encoder/ms-marco-MiniLM-L6-v2", RELEVANCE, False, False, 6, 384, 91, _APACHE),
    Start("cross-encoder/mmarco-mMiniLMv2-L12-H384-v1", RELEVANCE, True, True, 12, 384, 471, _APACHE),  # noqa: E501
)
# fmt: on


def start_named(name: str) -> Start | None:
    return next((start for start in STARTS if start.name == name), None)


def ranked(wanted: tuple[str, ...], is_english: bool, is_large: bool) -> list[Start]:
    """Order the starts that were trained on one of `wanted`, from the most suitable.

    The language counts first, then not being too large, and then the place in `wanted`.
    """

    def misfit(start: Start) -> tuple[bool, bool, int, bool]:
        is_other_language = start.is_multilingual == is_english
        is_too_large, is_too_small = start.is_large > is_large, start.is_large < is_large
        return is_other_language, is_too_large, wanted.index(start.trained_on), is_too_small

    return sorted((start for start in STARTS if start.trained_on in wanted), key=misfit)
