"""Tree utilities for batches, which are nested dataclasses with arrays in their fields."""

from collections.abc import Callable
from typing import Any


def map_leaves(nest: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Copy `nest`, with `change` applied to each value of type `kind`."""
    if isinstance(nest, kind):
        return change(nest)
    if hasattr(nest, "__dataclass_fields__"):
        return type(nest)(**{name: map_leaves(x, kind, change) for name, x in vars(nest).items()})
    return nest


def leaves(nest: Any, kind: Any) -> list[Any]:
    """List the values of type `kind` in `nest`, in the order of its fields."""
    if isinstance(nest, kind):
        return [nest]
    values = vars(nest).values() if hasattr(nest, "__dataclass_fields__") else ()
    return [leaf for value in values for leaf in leaves(value, kind)]
