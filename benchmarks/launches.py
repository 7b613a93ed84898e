"""Counts the device operators and the waits in one CUDA training step of BERT-base, with no GPU.

The step is traced on fake tensors, in bf16 with default flags, before any CUDA graph hides its
launches. A view is no operator; a Triton kernel is one. It prints a Markdown table.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.core.examples import Examples, Ragged
from snugfit.engine.device import Device, repack
from snugfit.engine.learner import Learner
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings
from snugfit.models.embedding import UsedRows
from snugfit.models.heads.classifier import wrap_classifier
from snugfit.models.ops import cuda
from snugfit.models.ops.cuda import gate, varlen
from snugfit.tasks.supervised.classify import Classify

LENGTHS = {
    "32 of 128 tokens": [128] * 32,
    "32 of 5 to 36": list(range(5, 37)),
    "31 of 9, and one of 512": [9] * 31 + [512],
    "32 of 16 to 512": list(range(16, 513, 16)),
}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FREE = "empty", "new_empty", "_unsafe_view", "lift_fresh", "scalar_tensor"


class Count(TorchDispatchMode):
    """Counts operators by name. One that needs a tensor's values on the host is a "wait"."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.waits = 0

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        # Indexing has a shape that depends on values only if it is by a mask.
        by_numbers = name == "index" and all(x is None or x.dtype != torch.bool for x in args[1])
        if _WAITS & set(op.tags) and not by_numbers:
            self.waits += 1
            return False if torch.Tag.data_dependent_output in op.tags else args[0]
        if op.namespace == "aten" and not op.is_view and not name.startswith(_FREE):
            self.operators[name] += 1
        return op(*args, **kwargs or {})


@dataclass
class PosingDevice(Device):
    """A CPU that lays batches out as a GPU does."""

    def put(self, batch: Any, bucket: bool = False) -> Any:
        return super().put(repack(batch, bucket))


@contextmanager
def posing_as_cuda() -> Iterator[None]:
    """Send CPU tensors down the CUDA path. A CPU-only torch has no autograd for fake CUDA ones."""
    with (
        patch.object(torch.Tensor, "is_cpu", False),
        patch.object(gate, "DEVICE_TYPE", "cpu"),
        patch.object(varlen, "has_flash", lambda _, dtype: dtype.itemsize == 2),
    ):
        yield


def _dropout(x: torch.Tensor, p: float, training: bool = True, inplace: bool = False) -> Any:
    """One operator, as on CUDA."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _sdpa(q: Any, k: Any, v: Any, attn_mask: Any, dropout_p: float, **settings: Any) -> Any:
    """The kernel that CUDA takes where there is a mask. That mask's conversion is not counted."""
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(q, k, v, None, True, dropout_p, scale=settings["scale"])[0]


def our_step(model: Any, examples: Examples) -> Callable[[], Any]:
    device = PosingDevice(torch.device("cpu"), "bf16", 32_768)
    optimizer = Optimizer(model, OptimizerSettings())
    learner = Learner(wrap_classifier(model), Classify(("a", "b")), optimizer, device, 10_922)
    return lambda: learner.step(examples, 1e-5, seed=0)


def stock_step(model: Any, examples: Examples) -> Callable[[], Any]:
    """The Trainer's step without its bookkeeping."""
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    ids = torch.ones(len(examples), examples["tokens"].lengths.max(), dtype=torch.long)
    batch = {"input_ids": ids, "attention_mask": ids, "labels": ids[:, 0]}

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def trace(make_step: Callable[..., Callable[[], Any]], lengths: list[int], config: Any) -> Count:
    tokens = Ragged.from_rows([[1] * length for length in lengths], np.int32)
    examples = Examples({"tokens": tokens, "class": Ragged.from_scalars(np.zeros(32, np.int32))})
    count = Count()

    class Kernel:
        def __getitem__(self, _grid: Any) -> Callable[..., None]:
            return lambda *_, **__: count.operators.update(["triton"])

    kernels = SimpleNamespace(norm_forward=Kernel(), norm_backward=Kernel())
    with ExitStack() as stack:
        for context in (
            posing_as_cuda(),
            patch.multiple(gate, passes=lambda *_: True, has_triton=lambda: True),
            patch.object(cuda, "kernels", kernels, create=True),
            patch.multiple(functional, dropout=_dropout, scaled_dot_product_attention=_sdpa),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            stack.enter_context(context)
        model = transformers.BertForSequenceClassification(config)
        if make_step is our_step:  # as `train` does
            model.set_input_embeddings(UsedRows(model.get_input_embeddings(), np.arange(100)))
        step = make_step(model, examples)
        step()  # the first makes the stock optimizer's state
        count.operators.clear()
        with count:
            step()
    return count


def main() -> None:
    print("| Rows | Side | Operators | Of which attention | Waits |\n" + "|---" * 5 + "|")
    for rows, lengths in LENGTHS.items():
        for side, step in (("snugfit", our_step), ("Stock", stock_step)):
            count = trace(step, lengths, transformers.BertConfig())
            attention = sum(n for name, n in count.operators.items() if "attention" in name)
            print(f"| {rows} | {side} | {count.operators.total()} | {attention} | {count.waits} |")


if __name__ == "__main__":
    main()
