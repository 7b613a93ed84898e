"""The file that a command's --out names."""

from pathlib import Path

from snugfit.core.errors import UserError
from snugfit.core.places import is_remote, place_of


def output_path(files: list[str], target: str) -> Path:
    """Resolve --out, and refuse it if it is one of the input files."""
    from snugfit.data.dataset.named import fetch
    from snugfit.data.files.finding import list_files

    out = place_of(target)
    if out.exists() and not is_remote(out):
        found = (Path(file.path) for path in files for file in list_files(fetch(path))[0])
        if any(path.exists() and path.samefile(out) for path in found):
            raise UserError(f"--out {out} is the input, and would lose its texts. Choose another.")
    return out
