"""What a pre-training run reads: a token store, raw text that becomes one, or existing shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.files import fingerprint, locked
from snugfit.data.cache import cache_folder
from snugfit.data.corpus.store import FORMAT, Corpus, read_corpus_manifest
from snugfit.data.corpus.windows import hold_out
from snugfit.data.instances import importing
from snugfit.data.raw.sources import find_sources, stamp
from snugfit.data.store import Store
from snugfit.data.tables import Data, as_paths
from snugfit.data.text_file import TextFile
from snugfit.jobs.options import PrepareOptions, TextOptions
from snugfit.jobs.prepare import fill_store
from snugfit.jobs.tokenizers import check_store
from snugfit.models.hub import ModelFolder
from snugfit.tasks.objectives import Feed, Objective

Source: TypeAlias = Corpus | Sequence[TextFile]

_USUAL_LENGTH = 128


class Material(Protocol):
    @property
    def fingerprint(self) -> str: ...

    @property
    def tokens(self) -> int: ...

    @property
    def usual_length(self) -> int: ...

    def feeds(self, objective: Objective, length: int, eval_share: float) -> tuple[Feed, Feed]:
        """The rows to train on, and those held out, of which there may be none."""


def find_text(data: Data, skipping: Path | None = None) -> Source:
    return _named_store(data) or find_sources(data, skipping)


def as_corpus(source: Source, options: TextOptions, tokenizer: Any, folder: ModelFolder) -> Corpus:
    """A store that `tokenizer`, which is from `folder`, can read."""
    if not isinstance(source, Corpus):
        return prepared(source, options, folder)
    check_store(source, tokenizer, folder)
    return source


def _named_store(data: Data) -> Corpus | None:
    """The token store that `data` is, if it is one."""
    folders = [Path(path).expanduser() for path in as_paths(data) or ()]
    stores = [folder for folder in folders if folder.is_dir() and read_corpus_manifest(folder)]
    if stores and len(folders) > 1:
        raise UserError(
            f"{stores[0]} is a token store, which must be the only data. To add text to it: "
            f"snugfit prepare TEXT --out {stores[0]}"
        )
    return Corpus(stores[0]) if stores else None


def prepared(
    files: Sequence[TextFile], options: TextOptions, tokenizer: ModelFolder | None
) -> Corpus:
    """A store of these files in the cache. Without a tokenizer, `options` train one."""
    given = {option.name: getattr(options, option.name) for option in fields(TextOptions)}
    given["tokenizer"] = tokenizer and tokenizer.fingerprint(weights=False)
    key = fingerprint([(file.address, stamp(file)) for file in files], given)
    folder = cache_folder() / "corpora" / f"{FORMAT}-{key}"
    log.info(f"The text's token store is {folder}")
    given["tokenizer"] = tokenizer and str(tokenizer.path)
    with locked(folder, wait=True):
        fill_store(folder, files, PrepareOptions(**given))
    return Corpus(folder)


@dataclass(frozen=True)
class Text:
    corpus: Corpus
    held: Corpus | None = None  # to validate on, instead of a share of `corpus`
    usual_length = _USUAL_LENGTH

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint

    @property
    def tokens(self) -> int:
        return self.corpus.tokens

    def feeds(self, objective: Objective, length: int, eval_share: float) -> tuple[Feed, Feed]:
        train, held = hold_out(self.corpus, 0 if self.held else eval_share)
        if self.held:
            held, _ = hold_out(self.held, 0)
        return objective.over(self.corpus, train, length), objective.over(
            self.held or self.corpus, held, length
        )


@dataclass
class Instances:
    """Shards of one length or several. Each is imported when a phase first needs it."""

    files: dict[int, list[TextFile]]  # by the length of their rows
    tokenizer: Any
    lengths: Sequence[int | None]  # of the phases; None for the usual one
    _stores: dict[tuple[int, bool], Store | None] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        stores = (self._store(length, held) for length in self.lengths for held in (False, True))
        return fingerprint(sorted({store.fingerprint for store in stores if store}))

    @property
    def tokens(self) -> int:
        return self._training_store(self.lengths[0]).tokens

    @property
    def usual_length(self) -> int:
        return min(self.files)

    def feeds(self, objective: Objective, length: int, eval_share: float) -> tuple[Feed, Feed]:
        train, test = self._training_store(length), self._store(length, held=True)
        kept = len(train) if test else len(train) - round(eval_share * len(train))
        if test:
            held = range(min(len(test), round(eval_share * len(train))))
        elif held := range(kept, len(train)):
            log.warning(
                "The shards have no _test_ files, so their last rows are held out. Shards repeat "
                "their text, so the score will flatter the model."
            )
        return objective.stored(train, range(kept)), objective.stored(test or train, held)

    def _training_store(self, length: int | None) -> Store:
        if not (store := self._store(length, held=False)):
            raise UserError("The shards hold no rows to train on, or only test files. Check them.")
        return store

    def _store(self, length: int | None, held: bool) -> Store | None:
        fitting = [size for size in self.files if size <= (length or self.usual_length)]
        if not fitting:
            raise UserError(
                f"The shards hold rows of {' and '.join(map(str, self.files))} tokens, which "
                f"cannot be cut to {length}. Choose such a length, or pre-train from a token store."
            )
        key = max(fitting), held
        if key not in self._stores:
            files = [file for file in self.files[key[0]] if importing.is_held_out(file) == held]
            self._stores[key] = importing.import_instances(files, self.tokenizer) if files else None
        return self._stores[key]
