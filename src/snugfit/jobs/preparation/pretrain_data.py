"""The data of a pre-training run: a token store, raw text that becomes one, or existing shards."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

from snugfit.core.cache import cache_folder, filling, hold
from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.files import fingerprint, locked
from snugfit.core.places import StoragePath, place_of
from snugfit.data.corpus.store import FORMAT, SHARDS, Corpus, read_corpus_manifest
from snugfit.data.corpus.windows import hold_out
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.files.text_file import TextFile
from snugfit.data.instances import importing
from snugfit.data.raw.sources import find_sources, stamp
from snugfit.data.tokens.store import Store
from snugfit.jobs.options import PrepareOptions, TextOptions
from snugfit.jobs.preparation.fill_store import fill_store
from snugfit.jobs.preparation.tokenizers import check_store
from snugfit.models.hub import ModelFolder
from snugfit.tasks.pretraining.objectives import ExampleSource, Objective

Source: TypeAlias = Corpus | Sequence[TextFile]

_USUAL_LENGTH = 128


def find_text(data: Data, skipping: StoragePath | None = None) -> Source:
    """Resolve `data` to a token store or to raw files, leaving out the folder `skipping`."""
    return _named_store(data) or find_sources(data, skipping)


def as_corpus(source: Source, options: TextOptions, tokenizer: Any, folder: ModelFolder) -> Corpus:
    """Return `source` as a store that `tokenizer`, from `folder`, can read; prepare it if raw."""
    if not isinstance(source, Corpus):
        return prepared(source, options, folder)
    check_store(source, tokenizer, folder)
    return source


def _named_store(data: Data) -> Corpus | None:
    """Open `data` as a token store, if it is one."""
    folders = [place_of(path) for path in as_paths(data) or () if _may_be_folder(path)]
    stores = [folder for folder in folders if folder.is_dir() and read_corpus_manifest(folder)]
    if stores and len(folders) > 1:
        raise UserError(
            f"{stores[0]} is a token store, which must be the only data. To add text to it: "
            f"snugfit prepare TEXT --out {stores[0]}"
        )
    return Corpus(stores[0]) if stores else None


def _may_be_folder(path: str) -> bool:
    return not re.search(r"^(https?|hf)://|::|://.*[*?]", path)


def prepared(
    files: Sequence[TextFile], options: TextOptions, tokenizer: ModelFolder | None
) -> Corpus:
    """Tokenize the files into a cached store. Without a tokenizer, `options` train one."""
    given = {option.name: getattr(options, option.name) for option in fields(TextOptions)}
    given["tokenizer"] = tokenizer and tokenizer.fingerprint(weights=False)
    key = fingerprint([(file.address, stamp(file)) for file in files], given)
    name = f"corpora/{FORMAT}-{key}"
    hold(folder := cache_folder() / name)
    log.info(f"The text's token store is {folder}")
    given["tokenizer"] = tokenizer and str(tokenizer.path)
    # A trained tokenizer is never dropped: another might differ, and a stopped run needs this one.
    with filling(f"{name}/{SHARDS}" if options.vocab_size else name), locked(folder, wait=True):
        fill_store(folder, files, PrepareOptions(**given))
    return Corpus(folder)


@dataclass(frozen=True)
class Text:
    """Pre-training data in a token store."""

    corpus: Corpus
    held_out: Corpus | None = None  # to validate on, instead of a share of `corpus`
    usual_length = _USUAL_LENGTH

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint

    @property
    def tokens(self) -> int:
        return self.corpus.tokens

    def sources(
        self, objective: Objective, length: int, eval_share: float
    ) -> tuple[ExampleSource, ExampleSource]:
        """Return the training rows and the held-out rows, of which there may be none."""
        train, held_out = hold_out(self.corpus, 0 if self.held_out else eval_share)
        if self.held_out:
            held_out, _ = hold_out(self.held_out, 0)
        other = self.held_out or self.corpus
        return objective.over(self.corpus, train, length), objective.over(other, held_out, length)

    def addresses(self, address_of: Callable[[StoragePath], str]) -> dict[str, Any]:
        """Return the stores' addresses, for `pretrain_data_at`."""
        held_out = self.held_out and address_of(self.held_out.folder)
        return {"corpus": address_of(self.corpus.folder), "held": held_out}


@dataclass(frozen=True)
class Instances:
    """Pre-training data in imported shards, by sequence length. `tests` are their test files."""

    stores: dict[int, Store]
    tests: dict[int, Store]
    usual_length: int

    @classmethod
    def imported(
        cls, files: dict[int, list[TextFile]], tokenizer: Any, lengths: Sequence[int | None]
    ) -> Self:
        """Import only the shards that phases of these lengths need; None means the shortest."""
        stores, tests = dict[int, Store](), dict[int, Store]()
        sizes = (_longest_fitting(files, length or min(files)) for length in lengths)
        for size in dict.fromkeys(sizes):
            for side, held_out in ((stores, False), (tests, True)):
                chosen = [file for file in files[size] if importing.is_held_out(file) == held_out]
                if chosen:
                    side[size] = importing.import_instances(chosen, tokenizer)
            if not stores.get(size):
                raise UserError(
                    "The shards hold no rows to train on, or only test files. Check them."
                )
        return cls(stores, tests, min(files))

    @property
    def fingerprint(self) -> str:
        stores = *self.stores.values(), *self.tests.values()
        return fingerprint(sorted({store.fingerprint for store in stores if store}))

    @property
    def tokens(self) -> int:
        """The number of tokens in the first phase's shards."""
        return next(iter(self.stores.values())).tokens

    def sources(
        self, objective: Objective, length: int, eval_share: float
    ) -> tuple[ExampleSource, ExampleSource]:
        size = _longest_fitting(self.stores, length)
        train, test = self.stores[size], self.tests.get(size)
        count = round(eval_share * len(train))
        kept = len(train) if test else len(train) - count
        held_out = range(min(len(test), count)) if test else range(kept, len(train))
        return objective.stored(train, range(kept)), objective.stored(test or train, held_out)

    def addresses(self, address_of: Callable[[StoragePath], str]) -> dict[str, Any]:
        return {
            side: {str(size): address_of(store.folder) for size, store in stores.items()}
            for side, stores in (("stores", self.stores), ("tests", self.tests))
        }


PretrainData: TypeAlias = Text | Instances


def _longest_fitting(sizes: Collection[int], length: int) -> int:
    if not (fitting := [size for size in sizes if size <= length]):
        raise UserError(
            f"The shards hold rows of {' and '.join(map(str, sizes))} tokens, which cannot be cut "
            f"to {length}. Choose such a length, or pre-train from a token store."
        )
    return max(fitting)


def pretrain_data_at(addresses: dict[str, Any]) -> PretrainData:
    """Reopen the data on a worker, from the result of its `addresses` method."""
    if "corpus" in addresses:
        held_out = addresses["held"]
        return Text(Corpus(place_of(addresses["corpus"])), held_out and Corpus(place_of(held_out)))
    stores, tests = (
        {int(size): Store.at(place_of(address)) for size, address in addresses[side].items()}
        for side in ("stores", "tests")
    )
    return Instances(stores, tests, min(stores))
