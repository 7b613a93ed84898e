"""The folder that --out names, in which an old result goes only when its successor is whole.

A successor is built in the subfolder `NEXT`. Promoting it begins by writing a list of what is to be
removed and moved, so the next command can finish a promotion that was killed.
"""

import os
from collections.abc import Iterable

from snugfit.core.errors import UserError
from snugfit.core.files import LOCK, PARTIAL, locked, read_manifest, remove, write_json, writing
from snugfit.core.places import StoragePath, move, place_of

NEXT = ".snugfit-next"
FOR_WORKERS = ".workers"  # in a run's folder: copies of what other machines could not see
_HARMLESS = {LOCK, NEXT, FOR_WORKERS, ".DS_Store", "Thumbs.db", ".gitkeep"}
_PROMOTION, _FORMAT = ".promotion.json", 1


def out_folder(out: str | os.PathLike[str]) -> StoragePath:
    """Resolve the folder, which need not exist yet, and finish any promotion that was killed."""
    path = place_of(out)
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Give --out a folder that is new or empty.")
    if (path / _PROMOTION).exists():
        with locked(path):
            _finish_promotion(path)
    return path


def foreign_entries(folder: StoragePath, manifest: str) -> list[str]:
    """List a folder's entries, except those that a job may leave before it writes `manifest`."""
    with writing(folder):
        found = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    return sorted(found - _HARMLESS - {manifest + PARTIAL, _PROMOTION + PARTIAL})


def promote(folder: StoragePath, old: Iterable[str], manifest: str) -> None:
    """Replace the entries `old` by those of `NEXT`. The caller holds the lock.

    No reader meets a mixture: all old entries go before a new one comes, and the files that make a
    folder a model or a store come last.
    """
    with writing(folder):
        new = [entry.name for entry in (folder / NEXT).iterdir() if entry.name[0] != "."]
    new.sort(key=lambda name: (name == manifest, name == "config.json", name))
    stale = sorted({*old, *new} - {manifest}, key="config.json".__ne__)
    write_json(folder / _PROMOTION, {"format": _FORMAT, "remove": stale, "move": new})
    _finish_promotion(folder)


def _finish_promotion(folder: StoragePath) -> None:
    if (plan := read_manifest(folder / _PROMOTION, _FORMAT)) is None:
        return
    with writing(folder):
        # Names are taken only if they are listed, so that no edited file can point elsewhere.
        there = {entry.name for entry in folder.iterdir()}
        for name in filter(there.__contains__, plan["remove"]):
            remove(folder / name)
        write_json(folder / _PROMOTION, plan | {"remove": []})
        waiting = {entry.name for entry in (folder / NEXT).glob("*")}
        for name in filter(waiting.__contains__, plan["move"]):
            move(folder / NEXT / name, folder / name)
        remove(folder / NEXT)
        remove(folder / _PROMOTION)
