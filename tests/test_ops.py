import copy

import pytest
import torch

from snugfit.models import ops
from snugfit.models.ops import dropout, linear


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.93])
def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x = torch.ones(1001, 399, requires_grad=True)
    y = dropout(x, rate)
    dropped = (y == 0).flatten().double()
    for lane in range(4):  # the four elements that share one draw
        assert dropped[lane::4].mean() == pytest.approx(rate, abs=0.006)
    assert (dropped[1:] * dropped[:-1]).mean() == pytest.approx(rate**2, abs=0.006)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=2e-4)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_dropout_follows_the_seed():
    def mask(seed):
        torch.manual_seed(seed)
        return dropout(torch.ones(99), 0.5)

    assert torch.equal(mask(1), mask(1))
    assert not torch.equal(mask(1), mask(2))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("onednn", sorted({False, hasattr(torch.ops.mkldnn, "_linear_pointwise")}))
def test_linear_adds_to_gradients_as_autograd_does(bias, onednn, monkeypatch):
    monkeypatch.setattr("snugfit.models.ops._ONEDNN", onednn)
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 5, bias)
    plain = copy.deepcopy(ours)
    results = []
    for layer, apply in ((ours, linear), (plain, lambda x, layer: layer(x))):
        layer.weight.grad = torch.ones(5, 5)
        x = torch.arange(35.0).view(7, 5).cos().requires_grad_()
        y = apply(apply(x, layer).tanh(), layer)  # twice, as ALBERT shares its layers
        y.sin().sum().backward()
        results.append([y, x.grad, *(parameter.grad for parameter in layer.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x, _: ops.relu_dropout(x * 1, 0.3), lambda x, _: ops.dropout(x.relu(), 0.3)),
        (lambda x, w: ops.rms_norm(x, w, 0.1), lambda x, w: torch.rms_norm(x, [7], w, 0.1)),
    ],
    ids=["relu_dropout", "rms_norm"],
)
def test_fused_operations_equal_their_parts(ours, plain):
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((9, 7), 7)]
    results = []
    for operation in (ours, plain):
        torch.manual_seed(0)
        output = operation(*inputs)
        gradients = torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)
        results.append([output, *gradients])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
