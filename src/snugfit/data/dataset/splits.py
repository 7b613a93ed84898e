"""Folders and named data sets that hold training, validation and test files side by side."""

import re
from pathlib import PurePath

from snugfit.core.console import log
from snugfit.core.errors import UserError, listed
from snugfit.data.dataset.named import fetch
from snugfit.data.files.finding import TABLE_SUFFIXES, Data, as_paths, list_files

_WORDS = {"train": "train|training", "dev": "dev|val|valid|validation|eval", "test": "test"}
_NOT_DATA = (".md", ".py", ".pdf", ".html", ".zip", ".lock")


def training_split(data: Data) -> tuple[Data, Data | None]:
    """Return the training data, and the validation data if it comes with some."""
    data, files = _open(data)
    if not (train := _pick(data, files, "train")):
        return data, None
    return train, _pick(data, files, "dev") or None


def scoring_split(data: Data, *preferred: str) -> Data:
    """Return the first of the `preferred` splits that the data has, or else all the data."""
    data, files = _open(data)
    return next(filter(None, (_pick(data, files, split) for split in preferred)), data)


def _open(data: Data) -> tuple[Data, list[str]]:
    """Download the data if it is a name. Return it, and its files' names if it is one folder."""
    if (paths := as_paths(data)) is None:
        return data, []
    paths = [fetch(path) for path in paths]
    if len(paths) > 1:
        return paths, []
    files, folder = list_files(paths[0])
    names = [PurePath(file.path).name for file in files if file.suffix not in _NOT_DATA]
    if folder and not any(file.suffix in TABLE_SUFFIXES for file in files):
        nested = [file for file in list_files(paths[0], True)[0] if file.suffix == ".ann"]
        # brat's files are documents, whatever their names, so only its subfolders are splits.
        places = (PurePath(file.path).relative_to(folder).parts for file in nested)
        names = sorted({parts[0] for parts in places if parts[1:]}) if nested else names
    return paths[0], [name for name in names if folder and not name.startswith(".")]


def _pick(folder: Data, names: list[str], split: str) -> list[str]:
    words = _WORDS[split]
    exact = re.compile(rf"({words})(_(mis)?matched)?\.[a-z]", re.IGNORECASE)
    loose = re.compile(rf"(?<![a-z])({words})(set)?(?![a-z])", re.IGNORECASE)
    found = list(filter(exact.match, names)) or list(filter(loose.search, names))
    parts = r"[-_]\d+(-of-\d+)?(-[\da-f]{16})?|_(mis)?matched"
    if len({re.sub(parts, "", name) for name in found}) > 1:
        raise UserError(
            f"{folder} holds several {split} files that are not parts of one ({listed(found)}).\n"
            "Name the file that you mean; for training, give the other to --eval."
        )
    if found and len(found) < len(names):
        log.info(f"Taking {listed(found, 3)} from {folder} as its {split} data")
    return [f"{str(folder).rstrip('/')}/{name}" for name in found]
