import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugfit.engine.communicator import Communicator
from snugfit.engine.optim import newton_schulz
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.optim.updates import OptimizerSettings, Update

LR, DECAY = 0.01, 0.1
SHAPES = {"a": (5, 7), "b": (11, 3), "c": (5, 7), "idle": (4, 4), "table": (9, 4), "bias": (6,)}
UPDATES = dict.fromkeys(["a", "b", "c", "idle"], Update("muon")) | {"table": Update(lr_scale=10)}
SETTINGS = {"weight_decay": DECAY, "overrides": UPDATES | {"b": Update("muon", 0.5)}}


def by_svd(matrix, *_):
    """The same polynomials, on the singular values themselves."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / torch.linalg.vector_norm(values, 8).clamp_min(1e-30)
    for a, b, c in newton_schulz._STEPS:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def new_model():
    torch.manual_seed(0)
    return torch.nn.ParameterDict({n: torch.randn(s).double() for n, s in SHAPES.items()})


@given(st.integers(1, 24), st.integers(1, 24), st.integers(-8, 4))
def test_singular_values_end_near_one_at_any_scale(rows, columns, exponent):
    torch.manual_seed(rows * columns)
    left, _, right = torch.linalg.svd(torch.randn(2, rows, columns), full_matrices=False)
    matrices = left * torch.linspace(1, 0.05, min(rows, columns)) @ right * 10.0**exponent
    found = left.mT @ newton_schulz.orthogonalize(matrices) @ right.mT
    torch.testing.assert_close(found, torch.eye(len(found[0])).expand_as(found), rtol=0, atol=0.25)


def test_it_equals_torchs_muon_and_adamw_and_passes_over_a_bad_step(monkeypatch):
    # torch iterates in bf16 and with other coefficients. All else is its own.
    monkeypatch.setattr("torch.optim._muon._zeropower_via_newtonschulz", by_svd)
    model = new_model()
    plain, optimizer = copy.deepcopy(model), Optimizer(model, OptimizerSettings(**SETTINGS))
    matrices = [{"params": [plain[n] for n in ("a", "c", "idle")]}]
    matrices += [{"params": plain["b"], "lr": LR / 2}]
    others = [{"params": plain["table"], "lr": 10 * LR, "weight_decay": DECAY / 10}]
    references = (
        torch.optim.Muon(matrices, LR, DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([*others, {"params": plain["bias"]}], LR, weight_decay=0),
    )
    for index, scale in enumerate([0.01, 3] * 5):  # clipped every other time
        if index % 4 == 0:
            optimizer.gradients[3] = torch.nan if index else torch.inf
            assert not optimizer.step(LR).isfinite()
        optimizer.gradients.zero_()
        for name, parameter in plain.items():
            parameter.grad = torch.randn_like(parameter) * scale * (name != "idle")
            model[name].grad.copy_(parameter.grad)
        optimizer.step(LR)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        for reference in references:
            reference.step()
    torch.testing.assert_close(dict(model), dict(plain), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("workers", [2, 3, 9])
def test_the_shards_of_any_workers_make_up_one_whole_step(workers, monkeypatch):
    monkeypatch.setattr(Communicator, "broadcast", lambda *_: None)

    def stepped(comm):
        optimizer = Optimizer(new_model(), OptimizerSettings(**SETTINGS, sharded=True), comm)
        for gradient in optimizer.by_name(optimizer.gradients).values():
            gradient.normal_()
        optimizer.step(LR)
        return optimizer.weights[optimizer._shards[comm.rank] if comm.size > 1 else slice(None)]

    shards = [stepped(Communicator(rank, workers)) for rank in range(workers)]
    torch.testing.assert_close(torch.cat(shards), stepped(Communicator()), rtol=0, atol=1e-12)
