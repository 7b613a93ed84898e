"""Freezing an encoder's embeddings and lower layers, so that only the layers above them train."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from torch import nn

from snugfit.core.cache import cache_folder, filling
from snugfit.core.cache_usage import bound
from snugfit.core.errors import UserError
from snugfit.core.files import remove, writing
from snugfit.models.backbones.hidden_states import HiddenStates


def can_freeze(model: Any) -> bool:
    """Return whether a stock model's encoder has a list of layers that share no weights."""
    return bool(_layer_lists(model))


def freeze_layers(model: Any, count: int) -> None:
    """Freeze all of a stock model's encoder except its layers after the first `count`.

    What every layer shares, such as a table of relative positions, is frozen too.
    """
    if not can_freeze(model):
        raise UserError(
            f"{type(model).__name__} has no separate layers to freeze. Leave --freeze-layers out."
        )
    encoder = _encoder(model)
    upper = {id(p) for layers in _layer_lists(model) for p in layers[count:].parameters()}
    for name, parameter in encoder.named_parameters():
        if id(parameter) not in upper and not name.startswith(("pooler", "final_")):
            parameter.requires_grad_(False)


def can_store_states(model: Any) -> bool:
    """Return whether a model of ours can skip its frozen layers, and would gain by it.

    An accelerator computes them sooner than it could read them from a disk.
    """
    hf_model = model.hf_model
    is_encoder = model.is_packed and not hf_model.config.is_encoder_decoder
    has_layers = is_encoder and can_freeze(hf_model) and hf_model.config.num_hidden_layers > 1
    return has_layers and hf_model.device.type == "cpu"


@contextmanager
def storing_states(model: Any, count: int, name: str) -> Iterator[HiddenStates]:
    """Keep the outputs of the `count` frozen layers in the cache, until the block succeeds.

    A resumed run that gives the same `name` finds them again, to the last bit.
    """
    entry, backbone = f"states/{name}", model.backbone
    folder = cache_folder() / entry
    # The last layer computes only the positions that are read, so it always runs.
    depth = min(count, model.hf_model.config.num_hidden_layers - 1)
    with filling(entry):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        room = min(bound("SNUGFIT_CACHE_GB"), shutil.disk_usage(folder).free / 2)
        with closing(HiddenStates(backbone.encode, depth, folder / "states.db", room)) as states:
            backbone.frozen = states
            yield states
            backbone.frozen = None
        remove(folder)


def _encoder(model: Any) -> Any:
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def _layer_lists(model: Any) -> list[nn.ModuleList]:
    """Find the encoder's layers. XLM has a list for each kind of part."""
    depth, found = getattr(model.config, "num_hidden_layers", 0), list[nn.ModuleList]()
    for part in _encoder(model).modules():
        is_inside = any(part in outer.modules() for outer in found)
        if isinstance(part, nn.ModuleList) and len(part) == depth and not is_inside:
            found.append(part)
    return found
