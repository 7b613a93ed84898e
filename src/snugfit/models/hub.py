"""Resolution of a preset, hub name, folder or URL to a local folder with a usable model."""

import json
import time
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from snugfit.core.cache import local_copy
from snugfit.core.console import log
from snugfit.core.errors import UserError, did_you_mean, first_line, quoted
from snugfit.core.files import file_digest, fingerprint
from snugfit.core.places import place_of

PRESETS = {
    "fast": "sentence-transformers/all-MiniLM-L6-v2",
    "best": "answerdotai/ModernBERT-base",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
TOKENIZER_FOLDER = "tokenizer"  # where a token store, or a folder of shards, keeps its own
GRAPH, EXPORT_MANIFEST = "model.onnx", "export.json"
TRUST = "trust.npz"  # what a classifier needs to tell when not to answer
MODULES = "modules.json"  # marks a model that sentence-transformers saved
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")
_FOREIGN = {"TensorFlow": ("*.h5", "*.ckpt*", "saved_model.pb"), "Flax": ("*.msgpack",)}
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm")
_TOKENIZER = (*_VOCABULARIES, "tokenizer_config.json", "*tokens*.json", "merges.txt", "bpe.codes")
_SENTENCE = ("sentence_bert_config.json", "config_sentence_transformers.json", MODULES)
_IN_MODULES = ("[1-9]_*/config.json", "[1-9]_*/model.safetensors")
_SMALL = ("config.json", "generation_config.json", *_SENTENCE, *_TOKENIZER)


_downloads: list[float] = []  # the seconds of each, in this process


class OfflineError(UserError):
    """A download failed, and not because the hub refused it."""


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user would know it
    path: Path
    revision: str | None = None  # the hub's commit

    def files(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir() if entry.is_file())

    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "config.json").read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"{self.name}: cannot read config.json ({first_line(error)}). "
                "Save or download the model again."
            ) from error

    def has_vocabulary(self) -> bool:
        return bool(_matching(self.files(), _VOCABULARIES))

    def needed(self, weights: bool = True) -> list[str]:
        nested = (path for pattern in _IN_MODULES for path in sorted(self.path.glob(pattern)))
        names = [path.relative_to(self.path).as_posix() for path in nested]
        return _needed(self.files() + names, weights)

    def fingerprint(self, weights: bool = True) -> str:
        """Hash the tokenizer's files and, with `weights`, the model's."""
        files = self.files()
        wanted = _matching(files, _TOKENIZER)
        if weights:
            weight_files = _matching(files, _SAFETENSORS) or _matching(files, _PICKLES)
            wanted += ["config.json", *weight_files]
        return fingerprint({name: file_digest(self.path / name) for name in wanted})


def locate(
    name: str,
    *,
    weights: bool = True,
    allow_pickle: bool = False,
    allow_export: bool = False,
    revision: str | None = None,
) -> ModelFolder:
    """Find a model, or with weights=False only a tokenizer. What is cached needs no network."""
    path = Path(name).expanduser()
    if "://" in name or (name not in PRESETS and path.is_dir()):
        folder = _copied(name, weights) if "://" in name else ModelFolder(name, path)
        if weights and not (allow_export and EXPORT_MANIFEST in folder.files()):
            _choose_weights(name, folder.files(), allow_pickle)
        elif not folder.has_vocabulary() and (folder.path / TOKENIZER_FOLDER).is_dir():
            return ModelFolder(name, folder.path / TOKENIZER_FOLDER)
        return folder
    if name not in PRESETS and _is_meant_as_path(name, path):
        problem = "is a file" if path.exists() else "does not exist"
        raise UserError(f"The model {name} {problem}. Name the folder that holds its config.json.")
    repo = PRESETS.get(name, name)
    path = _in_cache(repo, revision, weights) or _download(repo, revision, weights, allow_pickle)
    folder = ModelFolder(repo, path, revision=path.name)
    if weights:
        _choose_weights(repo, folder.files(), allow_pickle)
    return folder


def with_modules(folder: ModelFolder) -> ModelFolder:
    """Fetch the files of sentence-transformers, if a cached model was downloaded without them."""
    if folder.revision and MODULES not in folder.files():
        try:
            _download(folder.name, folder.revision, False, False)
        except UserError as error:
            cause = first_line(error.__cause__ or error)
            log.warning(f"Cannot ask the hub how {folder.name} pools ({cause}). Using the mean.")
    return folder


def is_cached(repo: str) -> bool:
    return _in_cache(repo, None, True) is not None


def download_seconds() -> float:
    """Return how long this process has waited for the hub, which no time budget counts."""
    return sum(_downloads)


def _copied(url: str, weights: bool) -> ModelFolder:
    place = place_of(url)
    if not place.is_dir():
        raise UserError(f"The model {url} does not exist. Name the folder of its config.json.")
    if not weights and (place / TOKENIZER_FOLDER).is_dir():
        place /= TOKENIZER_FOLDER
    return ModelFolder(url, local_copy(place, lambda files: _needed(files, weights)))


def _needed(files: Collection[str], weights: bool) -> list[str]:
    """Select the files that loading reads."""
    small = _matching(files, ("snugfit.json", EXPORT_MANIFEST, TRUST, *_SMALL, *_IN_MODULES))
    kinds = (_matching(files, kind) for kind in (_SAFETENSORS, _PICKLES, ["*.onnx*"]))
    return small + next(filter(None, kinds), []) * weights


def _is_meant_as_path(name: str, path: Path) -> bool:
    return (
        name.startswith((".", "~"))
        or path.is_absolute()
        or path.exists()
        or len(path.parts) > 2
        or (len(path.parts) == 2 and (path.parts[0] == "runs" or any(path.parent.glob("*/*.json"))))
    )


def _matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in files if any(fnmatch(name, pattern) for pattern in patterns)]


def _choose_weights(name: str, files: Collection[str], allow_pickle: bool) -> list[str]:
    chosen = _matching(files, _SAFETENSORS) or _matching(files, _PICKLES)
    if not chosen:
        for framework, patterns in _FOREIGN.items():
            if foreign := _matching(files, patterns):
                raise UserError(
                    f"{name} has only {framework} weights ({foreign[0]}), and snugfit needs "
                    "PyTorch's.\nUse a copy that has model.safetensors, or convert this one with "
                    f"transformers 4: from_pretrained(..., from_"
                    f"{'tf' if framework == 'TensorFlow' else 'flax'}=True).save_pretrained(...)."
                )
    if not chosen and EXPORT_MANIFEST in files:
        raise UserError(f"{name} is an export, which only predicts. Name the model it came from.")
    if not chosen and "snugfit.json" in files:
        raise UserError(
            f"The run in {name} has not finished, or its model.safetensors has gone. Run its train "
            "command again first."
        )
    if not chosen or "config.json" not in files:
        raise UserError(
            f"{name} has no {'config.json' if chosen else 'model.safetensors'}, so it is not a "
            "model that snugfit can load. Name one that was written by save_pretrained."
        )
    if not allow_pickle and not _matching(chosen, _SAFETENSORS):
        raise UserError(
            f"{name} has its weights only as a pickle ({chosen[0]}). If you trust it, pass "
            "--allow-pickle, and it is read with torch's weights-only loader."
        )
    return chosen


def _in_cache(repo: str, revision: str | None, weights: bool) -> Path | None:
    """Return the cached copy, if it is complete. `_download` fetches the weights last."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = ModelFolder(repo, Path(config).parent)
    files = folder.files()
    needed = _matching(files, _SAFETENSORS[:2]) or _matching(files, _PICKLES[:2])
    for index in _matching(needed, ["*.json"]):
        listing = json.loads((folder.path / index).read_text(encoding="utf-8"))
        needed += listing["weight_map"].values()
    has_weights = bool(needed) and set(needed) <= set(files)
    return folder.path if folder.has_vocabulary() and (has_weights or not weights) else None


def _download(repo: str, revision: str | None, weights: bool, allow_pickle: bool) -> Path:
    import huggingface_hub as hub

    began = time.monotonic()
    try:
        info = hub.model_info(repo, revision=revision, timeout=30)
        names = [file.rfilename for file in info.siblings or ()]
        files = [name for name in names if "/" not in name]
        large = _choose_weights(repo, files, allow_pickle) if weights else []
        last = _matching(files, _VOCABULARIES) + large  # these mark a cached copy as whole
        wanted = [name for name in _matching(files, _SMALL) if name not in last] + last
        if not wanted:
            raise UserError(f"{repo} holds neither a model nor a tokenizer. Check the name.")
        log.info(f"Downloading {repo}")
        for name in _matching(names, _IN_MODULES):
            hub.hf_hub_download(repo, name, revision=revision)
        for name in wanted:  # `snapshot_download` would draw its bar in a log too
            path = Path(hub.hf_hub_download(repo, name, revision=revision)).parent
            revision = path.name
        return path
    except UserError:
        raise
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise _download_error(repo, error) from error
    finally:
        _downloads.append(time.monotonic() - began)


def _download_error(repo: str, error: Exception) -> UserError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or type(error).__name__ == "HFValidationError":
        return UserError(
            f"The model {quoted(repo, 200)} is not a folder, a preset ({', '.join(PRESETS)}) or a "
            f"model that you can reach on the Hugging Face Hub.{did_you_mean(repo, PRESETS)}\n"
            "Check the name. For a private or gated model, run `hf auth login` first."
        )
    return OfflineError(
        f"The model {quoted(repo, 200)} is not a folder, is not cached, and cannot be downloaded: "
        f"{first_line(error)}.\nCheck the name, the network and the free disk space; or copy the "
        "model here and pass its folder."
    )
