"""A part of an encoder's layers, so that a pass can stop after the frozen ones or start there."""

from typing import NamedTuple

from torch import Tensor


class Layers(NamedTuple):
    """The layers that a packed forward pass runs.

    Attributes:
        stop: If set, the pass returns that layer's input for every token, [tokens, width].
        hidden: The input of layer `start`, [tokens, width], unless that is the first.
    """

    start: int = 0
    stop: int | None = None
    hidden: Tensor | None = None


ALL = Layers()
