"""Who is answered: the API key, and the rule that only loopback goes without one."""

import base64
import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from snugfit.core.errors import UserError, first_line
from snugfit.jobs.options import ServeOptions
from snugfit.jobs.serving.errors import Refusal
from snugfit.jobs.serving.server import Address

_VARIABLE = "SNUGFIT_API_KEY"
_LOCAL_PAGE = re.compile(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


@dataclass(frozen=True)
class Access:
    key: str = field(default="", repr=False)
    is_open: bool = False

    @classmethod
    def of(cls, options: ServeOptions, address: Address) -> Self:
        key = _read_key(options.api_key_file)
        if key and options.no_auth:
            raise UserError(f"--no-auth contradicts the API key in {_VARIABLE} or --api-key-file.")
        if not (key or options.no_auth or ipaddress.ip_address(address.place[0]).is_loopback):
            raise UserError(
                f"--host {options.host} lets other machines in. Put an API key in {_VARIABLE} or "
                "in an --api-key-file, or pass --no-auth to answer anyone."
            )
        return cls(key, options.no_auth)

    def check(self, headers: Mapping[str, str]) -> None:
        if self.key:
            if not secrets.compare_digest(_given_key(headers), self.key.encode()):
                raise Refusal(401, "Send the API key, as the header `Authorization: Bearer KEY`.")
        # Any site that the user visits can have their browser call loopback.
        elif not (self.is_open or _LOCAL_PAGE.fullmatch(headers.get("origin", "http://localhost"))):
            raise Refusal(403, "Pages of other hosts need a server with an API key, or --no-auth.")


def _read_key(file: str | None) -> str:
    if file is None:
        return os.environ.get(_VARIABLE, "").strip()
    try:
        lines = Path(file).expanduser().read_text(encoding="utf-8-sig").strip().splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read --api-key-file {file}: {first_line(error)}.") from None
    if len(lines) != 1:
        raise UserError(f"--api-key-file {file} must hold one line: the key.")
    return lines[0]


def _given_key(headers: Mapping[str, str]) -> bytes:
    """Return a bearer token, or the password of basic authentication, as Label Studio sends."""
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip() if scheme.lower() == b"bearer" else b""
