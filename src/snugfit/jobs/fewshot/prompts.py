"""The choice of a run's patterns and verbalizers (each label's words)."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, did_you_mean, quoted
from snugfit.data.schema.columns import Sample
from snugfit.jobs.fewshot.names import Meanings
from snugfit.jobs.options import FewshotOptions
from snugfit.tasks.fewshot.patterns import Pattern, resolved
from snugfit.tasks.fewshot.verbalizer import Words, label_phrases, parse_words

# By the number of texts in a row. The first of each suits topics, and the second opinions.
_GENERAL = {
    1: (
        "[Category: {mask}] {text}",
        "{text} All in all, it was {mask}.",
        "{mask}: {text}",
        "{text} This is about {mask}.",
    ),
    2: ("{text2:bare}? {sep} {mask}, {text1}", "{text1:bare}? {sep} {mask}, {text2}"),
}
_ANY = ("{text} Answer: {mask}.", "{mask}: {text}")
# The pattern of auto for a single text: a topic mask and an opinion mask, in one pass.
_BOTH = "[Category: {mask}] {text} All in all, it was {mask}."


class Prompt(NamedTuple):
    pattern: str
    words: Words | None  # None if PETAL is to find them
    are_names: bool = False  # whether the words are merely the labels' names


@dataclass(frozen=True)
class Builtin:
    """A task of builtin.toml: its columns, verbalizer and patterns."""

    name: str
    text: Sequence[str]
    label: str
    verbalizer: Sequence[str]
    pattern: Sequence[str]

    @property
    def meanings(self) -> Meanings:
        return {entry.partition("=")[0]: entry.partition("=")[0] for entry in self.verbalizer}

    def fits(self, sample: Sample) -> bool:
        """Return whether a file has this task's columns and, if they are numbered, no others."""
        has_names = not self.label.isdecimal()
        size = len(sample.columns) - len(self.text)
        return set(self.text) <= set(sample.columns) and (has_names or size == 1)


@cache
def builtins() -> dict[str, Builtin]:
    tables = tomllib.loads(Path(__file__).with_name("builtin.toml").read_text(encoding="utf-8"))
    whole = {name: tables.get(own.pop("like", ""), {}) | own for name, own in tables.items()}
    return {name: Builtin(name, **own) for name, own in whole.items()}


def builtin_for(options: FewshotOptions, sample: Sample) -> Builtin | None:
    """Return the --builtin task or, given no words or pattern, one that the file clearly is."""
    if options.builtin:
        name = options.builtin.casefold().replace("_", "-").replace("agnews", "ag-news")
        if name not in builtins():
            raise UserError(
                f"There is no --builtin {quoted(options.builtin)}.{did_you_mean(name, builtins())} "
                f"Choose from {', '.join(builtins())}."
            )
        return builtins()[name]
    if options.pattern or options.verbalizer or options.text or options.find_words:
        return None
    for builtin in builtins().values():
        labels = {str(value).casefold() for value in sample.values(builtin.label)}
        is_known = labels and labels <= builtin.meanings.keys()
        if is_known and not builtin.label.isdecimal() and builtin.fits(sample):
            log.info(f"Using the patterns of --builtin {builtin.name}")
            return builtin
    return None


def probe_for(columns: Sequence[str]) -> Prompt:
    """Return the pattern of `auto`, which reads hidden states at its masks and needs no words."""
    return Prompt(_BOTH if len(columns) == 1 else _GENERAL.get(len(columns), _ANY)[0], None)


def choose_prompts(
    options: FewshotOptions, builtin: Builtin | None, meanings: Meanings, columns: tuple[str, ...]
) -> list[Prompt]:
    """Pair each pattern with words: its own, else the verbalizer's, label names, or PETAL's."""
    patterns = options.pattern or (_usable(builtin, columns) if builtin else ())
    patterns = patterns or _GENERAL.get(len(columns), _ANY)
    entries = options.verbalizer or (builtin.verbalizer if builtin else ())
    names = tuple(map(label_phrases, meanings.values()))
    # The name of a relation between two texts does not fit a general pattern's mask.
    has_names = all(names) and (len(columns) == 1 or bool(options.pattern))
    prompts = []
    for pattern in dict.fromkeys(patterns):
        own = Pattern(pattern, columns).own_words
        own = [] if options.verbalizer and not options.pattern else own
        if options.find_words or not (own or entries or has_names):
            prompts.append(Prompt(pattern, None))
        elif own or entries:
            prompts.append(Prompt(pattern, parse_words(own or entries, list(meanings), meanings)))
        else:
            prompts.append(Prompt(pattern, names, are_names=True))
    return prompts


def _usable(builtin: Builtin, columns: Sequence[str]) -> list[str]:
    usable, fault = [], None
    for pattern in builtin.pattern:
        try:
            resolved(pattern, columns)
            usable.append(pattern)
        except UserError as error:
            fault = error
    if fault and not usable:
        raise fault
    if fault:
        left = counted(len(builtin.pattern) - len(usable), "pattern")
        log.info(f"Leaving out {left} of {builtin.name} for texts that these rows lack")
    return usable
