"""What the engine needs from a task."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from numpy.typing import NDArray

from snugfit.core.examples import Examples

if TYPE_CHECKING:
    from torch import Tensor, nn

# Named sums over rows. Tallies merge by addition, so a score does not depend on how the rows
# were cut into batches.
Tally: TypeAlias = dict[str, NDArray[Any]]


class Task(Protocol):
    """Only `losses` and `outputs` touch the device, and neither may wait for it."""

    @property
    def metric(self) -> str:
        """The metric that picks the best model."""

    def collate(self, examples: Examples) -> Any:
        """One micro-batch: numpy arrays in any nest of dataclasses, which arrive as tensors."""

    def counts(self, examples: Examples) -> dict[str, float]:
        """For each loss term, how many targets these examples hold."""

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Each term, summed over its targets. The engine divides by the global batch's count."""

    def outputs(self, model: nn.Module, batch: Any) -> Tensor:
        """What scoring and decoding need, reduced as far as the device can."""

    def tally(self, outputs: NDArray[Any], examples: Examples) -> Tally: ...

    def metrics(self, tally: Tally) -> dict[str, float]:
        """Scores by name, "loss" among them."""
