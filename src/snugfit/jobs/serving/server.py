"""The listening socket, and uvicorn around the app."""

import os
import signal
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp

from snugfit.core.errors import Interrupted, UserError, first_line, quoted
from snugfit.core.signals import deferred_signals

_IDLE_SECONDS = 75  # longer than the minute for which load balancers reuse a connection


class Address(NamedTuple):
    family: socket.AddressFamily
    place: tuple[Any, ...]  # the IP address and the port, as `socket.bind` takes them


def resolve(host: str, port: int) -> Address:
    """Find the one address to listen on; IPv4's, if a name has both."""
    try:
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot find --host {quoted(host)}: {first_line(error)}. Give an address of this "
            "machine, such as 127.0.0.1."
        ) from None
    return Address(family, place)


def listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(address.place, family=address.family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {_url(address.place)}: {os.strerror(error.errno or 0)}. Choose "
            "another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(app: ASGIApp, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that were accepted."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            self.should_exit |= bool(signals)  # which came before uvicorn watched for them
            on_ready(_url(listener.getsockname()))

    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    with listener, deferred_signals() as signals:  # uvicorn raises them again as it ends
        Server(config).run([listener])
    if signal.SIGINT in signals:
        raise Interrupted(signal.SIGINT)


def _url(place: tuple[Any, ...]) -> str:
    host, port, *_ = place
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
