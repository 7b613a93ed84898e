"""`snugfit prepare`: raw text to a token store."""

from typing import Any

from snugfit.core.errors import UserError, listed
from snugfit.core.files import locked
from snugfit.data.corpus.store import MANIFEST, read_corpus_manifest
from snugfit.data.files.finding import Data
from snugfit.data.raw.sources import find_sources
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import PrepareOptions
from snugfit.jobs.out_folder import foreign_entries, out_folder
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.preparation.fill_store import fill_store, replace_store
from snugfit.jobs.preparation.tokenizers import check_tokenizer_options
from snugfit.jobs.results import PrepareResult


@takes(PrepareOptions)
def prepare(
    data: Data, out: PathLike, *, config: PathLike | None = None, **options: Any
) -> PrepareResult:
    """Tokenize raw text into the store `out`, for `pretrain` and `shards`.

    What the store already holds is kept and not done again, so the same call resumes after a stop,
    and a call with other files adds them.

    Args:
        data: A path, glob, folder or URL; a list of those; a list of dicts; a DataFrame; or a
            `datasets.Dataset`.
        config: A TOML file of options.
        options: The flags of `snugfit prepare`, such as `vocab_size=32000`.

    Raises:
        UserError: For anything that the caller can put right.
    """
    settings = parse(PrepareOptions, with_config(options, config))
    check_tokenizer_options(settings)
    folder = out_folder(out)
    if read_corpus_manifest(folder) is None and (found := foreign_entries(folder, MANIFEST)):
        raise UserError(
            f"{folder} holds files that are not a token store: {listed(found, 4)}.\n"
            "Give --out a folder that is new or empty. Even --overwrite only replaces a store."
        )
    files = find_sources(data, skipping=folder)
    with locked(folder):
        has_text = (read_corpus_manifest(folder) or {}).get("shards")
        fill = replace_store if settings.overwrite and has_text else fill_store
        return fill(folder, files, settings)
