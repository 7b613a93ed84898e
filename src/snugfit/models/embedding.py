"""Training of only those rows of the word embedding that the data uses.

AdamW does nothing to a row that never gets a gradient except shrink it by the weight decay, and
shrinks all such rows alike. So the rows in use become one small parameter, and a single number
stands for the decay of all the others. The result is AdamW's, without the zeroing, norm, moments
and checkpoint space of the rest: 92% of MiniLM's vocabulary, on Banking77.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.examples import Indices


class UsedRows(nn.Module):
    """An embedding that trains the rows in `vocabulary`, and one decay factor for the others."""

    table: Tensor  # [vocabulary, width], as it was before training
    slots: Tensor  # [vocabulary]: each token's place in `rows`, or -1

    def __init__(self, embedding: nn.Embedding, vocabulary: Indices) -> None:
        super().__init__()
        table = embedding.weight.detach()
        # The stock layer gives its padding row no gradient, even when a text holds that token.
        used = torch.from_numpy(vocabulary[vocabulary != embedding.padding_idx])
        slots = torch.full((len(table),), -1)
        slots[used] = torch.arange(len(used))
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("slots", slots.to(table.device), persistent=False)
        self.rows = nn.Parameter(table[used])
        # A matrix, so that the optimizer decays it. It never gets a gradient.
        self.shrink = nn.Parameter(table.new_ones(1, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        slots = self.slots[tokens]
        trained = functional.embedding(slots.clamp_min(0), self.rows)
        others = functional.embedding(tokens, self.table) * self.shrink.detach()[0]
        return torch.where((slots >= 0).unsqueeze(-1), trained, others)

    @property
    def weight(self) -> Tensor:
        """The whole table, with its current values."""
        table = self.table * self.shrink.detach()
        table[self.slots >= 0] = self.rows
        return table


@contextmanager
def training_used_rows(model: Any, vocabulary: Indices) -> Iterator[None]:
    """Swap `UsedRows` into a stock model, and afterwards write what was learnt back.

    A table that is tied to another layer gets a gradient in every row, and is left as it is.
    So is a frozen one.
    """
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    owners = [
        name.removesuffix(".weight")
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if type(embedding) is nn.Embedding and parameter is embedding.weight
    ]
    if len(owners) != 1 or not embedding.weight.requires_grad:
        yield
        return
    used = UsedRows(embedding, vocabulary)
    model.set_submodule(owners[0], used)
    try:
        yield
        with torch.no_grad():
            embedding.weight.data = used.weight
    finally:
        model.set_submodule(owners[0], embedding)
