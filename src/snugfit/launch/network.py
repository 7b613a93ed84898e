"""The choice of the network interface on which workers listen for each other."""

import socket
from ipaddress import ip_address

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def address_towards(target: str) -> str:
    """Return this machine's address on the route to `target`. A UDP connect sends nothing."""
    family = socket.AF_INET6 if ip_address(target).version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return probe.getsockname()[0]


def interface_of(address: str) -> str | None:
    """Return the name of the interface that has this address."""
    owners = psutil.net_if_addrs().items()
    return next((name for name, own in owners if address in (x.address for x in own)), None)
