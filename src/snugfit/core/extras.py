"""The check for optional dependencies."""

from importlib.util import find_spec

from snugfit.core.errors import UserError


def require(what: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UserError(f'{what} needs the "{extra}" extra. Run: pip install {" ".join(missing)}')
