"""`snugfit shards`: a token store to the folders that DeepSpeed's and NVIDIA's BERT read."""

import json
import shlex
import signal
from pathlib import Path
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import Interrupted, UserError, flag, listed
from snugfit.core.files import locked, read_manifest, remove, write_json, writing
from snugfit.core.places import place_of
from snugfit.data.corpus.store import Corpus
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import ShardsOptions
from snugfit.jobs.out_folder import NEXT, out_folder, promote
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.preparation.shard_writer import folders_of, is_whole, write_shards
from snugfit.jobs.preparation.tokenizers import open_tokenizer, save_tokenizer, tokenizer_of
from snugfit.jobs.results import ShardSet, ShardsResult
from snugfit.jobs.run_folder import defining
from snugfit.tasks.pretraining.vocabulary import Vocabulary

FORMAT = 1
# Beside the folders and never in them, where DeepSpeed would open it as a shard.
_MANIFEST = "shards.json"
_DEEPSPEED_TOKENS = 30_522
_LDDL_TOKENS = "[CLS]", "[SEP]", "[MASK]"


@takes(ShardsOptions)
def shards(
    store: PathLike, out: PathLike, *, config: PathLike | None = None, **options: Any
) -> ShardsResult:
    """Write masked sentence pairs into `out`/128 and `out`/512. The same call resumes.

    Args:
        store: What `prepare` made.
        options: The flags of `snugfit shards`, such as `format="lddl"`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    settings = parse(ShardsOptions, with_config(options, config))
    if "://" in str(out):
        raise UserError(f"--out must be a local folder, not {out}. Copy the result there after.")
    folder, corpus = out_folder(out), Corpus(place_of(store))
    corpus.check_whole()
    tokenizer = open_tokenizer(tokenizer_of(corpus.folder))
    _check_tokenizer(tokenizer, corpus, settings)
    if corpus.documents == 1:
        log.warning("The store has one document, so every random second segment is from it too.")

    with locked(folder):
        earlier = read_manifest(folder / _MANIFEST, FORMAT)
        is_store = folder.resolve() == corpus.folder.resolve()
        _check_free(folder, earlier, settings, is_store)
        place = folder / NEXT if earlier and settings.overwrite else folder
        manifest = _begin(place, corpus, settings)
        if not is_store:
            save_tokenizer(place, tokenizer)
        try:
            for length in map(str, settings.max_length):
                if not is_whole(place / length, manifest["sets"].get(length)):
                    made = write_shards(place / length, corpus, tokenizer, settings)
                    manifest["sets"][length] = made
                    write_json(place / _MANIFEST, manifest)
        except KeyboardInterrupt:
            log.info("Stopped. The finished files are kept; run the same command to carry on.")
            raise Interrupted(signal.SIGINT) from None
        if earlier and place != folder:
            old = (path.name for x in earlier["lengths"] for path in folders_of(folder / x))
            promote(folder, old, _MANIFEST)
    sets = {str(length): manifest["sets"][str(length)] for length in settings.max_length}
    advice = _deepspeed(folder, sets) if settings.format == "hdf5" else _lddl(folder, sets)
    return ShardsResult(format=settings.format, sets=sets, usage=advice)


def _check_tokenizer(tokenizer: Any, corpus: Corpus, options: ShardsOptions) -> None:
    vocabulary = Vocabulary.of(tokenizer)
    problem = None
    if vocabulary.mask is None or len(vocabulary.opening) != 1:
        problem = "has no [CLS] or no [MASK]"
    elif options.format == "lddl" and any(x.split() != [x] for x in tokenizer.get_vocab()):
        problem = "has tokens with spaces in them, which LDDL cannot hold"
    if problem:
        raise UserError(
            f"The tokenizer of {corpus.folder} {problem}. Prepare the text again with BERT's: "
            "--tokenizer google-bert/bert-base-uncased"
        )
    if options.format == "hdf5" and len(tokenizer) != _DEEPSPEED_TOKENS:
        log.warning(
            f"The store's tokenizer has {len(tokenizer):,} tokens. DeepSpeed's script sizes "
            f"its model for BERT's {_DEEPSPEED_TOKENS:,}, unless you edit it."
        )
    frame = tokenizer.cls_token, tokenizer.sep_token, tokenizer.mask_token
    if options.format == "lddl" and frame != _LDDL_TOKENS:
        log.warning(
            f"LDDL's loader takes only BERT's tokenizer, with {listed(_LDDL_TOKENS)}, but the "
            f"store's has {listed(frame)}. Only snugfit pretrain will read these shards."
        )
    if options.format == "lddl" and options.shards == 1:
        log.warning("LDDL's PyTorch loader refuses a bin of one file. Pass --shards 2 or more.")


def _check_free(folder: Path, earlier: Any, options: ShardsOptions, is_store: bool) -> None:
    """Refuse to write where the user has files of their own."""
    lengths = set(map(str, options.max_length)) - set(earlier["lengths"] if earlier else ())
    for place in (path for length in sorted(lengths) for path in folders_of(folder / length)):
        if place.exists() and not (place.is_dir() and not any(place.iterdir())):
            raise UserError(
                f"{place} exists, and snugfit did not write it. Move it, or change --out."
            )
    if earlier is None and (folder / "tokenizer").exists() and not is_store:
        raise UserError(f"{folder / 'tokenizer'} is in the way. Move it, or change --out.")


def _begin(folder: Path, corpus: Corpus, options: ShardsOptions) -> dict[str, Any]:
    """Write and return the manifest. A later call may add lengths, but change nothing else."""
    settings = defining(options)
    lengths = {str(length) for length in settings.pop("max_length")}
    earlier, changed = read_manifest(folder / _MANIFEST, FORMAT), []
    if earlier:
        changed = [flag(name) for name in settings if settings[name] != earlier["settings"][name]]
        changed += ["store"] * (earlier["store"] != corpus.fingerprint)
    if folder.name == NEXT and (changed or not earlier or lengths != set(earlier["lengths"])):
        with writing(folder):
            remove(folder)  # another command's successor, which was never finished
        earlier = None
    elif changed:
        raise UserError(
            f"{folder} holds shards that were made with another {' and '.join(changed)}. "
            "Choose another --out, or pass --overwrite to replace them."
        )
    new = {"format": FORMAT, "store": corpus.fingerprint, "settings": settings, "sets": {}}
    manifest: dict[str, Any] = earlier or new
    manifest["lengths"] = sorted({*manifest.get("lengths", ()), *lengths})
    write_json(folder / _MANIFEST, manifest)
    return manifest


def _deepspeed(folder: Path, sets: dict[str, ShardSet]) -> str:
    folder = folder.resolve()
    datasets = {length: {"pretrain_dataset": f"{folder.name}/{length}"} for length in sets}
    prefix = shlex.quote(str(folder.parent))
    lines = [
        "For DeepSpeed's bing_bert, put this under \"data\" in the model's JSON file:",
        f'  "mixed_seq_datasets": {json.dumps(datasets)}',
        "and give deepspeed_train.py, for each phase:",
    ]
    lines += [
        f"  --use_nvidia_dataset --data_path_prefix {prefix} --max_seq_length {length} "
        f"--max_predictions_per_seq {made['max_predictions']}"
        for length, made in sets.items()
    ]
    return "\n".join([*lines, "One of its epochs is one file for each GPU."])


def _lddl(folder: Path, sets: dict[str, ShardSet]) -> str:
    lines = ["Give LDDL's loader one of these folders. Their masks are static:"]
    for length, made in sets.items():
        lines.append(f"  {folder / length}: {made['files']} shards in each of {made['bins']} bins")
    rule = "The number of GPUs times loader workers must divide the number of shards (--shards)."
    return "\n".join([*lines, rule])
