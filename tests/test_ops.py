import copy

import pytest
import tiny
import torch

from snugfit.models.ops import primitives, sparse_relu
from snugfit.models.ops.primitives import dropout, linear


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
def test_linear_adds_to_gradients_as_autograd_does(bias):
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


def assert_same(ours, plain, inputs):
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (ours, plain)]
    torch.testing.assert_close([ours, gradients[0]], [plain, gradients[1]], rtol=1e-11, atol=1e-11)


def test_rms_norm_equals_torchs():
    x, weight = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((9, 7), 7))
    assert_same(
        primitives.rms_norm(x, weight, 0.1), torch.rms_norm(x, [7], weight, 0.1), [x, weight]
    )


@pytest.mark.parametrize(("shift", "sparse"), [(0, False), (-1, True), (-99, True)])
def test_the_feed_forward_layer_is_the_same_when_it_skips_zeros(shift, sparse, monkeypatch):
    tiny.scale_instead_of_dropping(monkeypatch)
    torch.manual_seed(0)
    up, down = (torch.nn.Linear(*size, bias=False).double() for size in ((9, 300), (300, 9)))
    x = torch.randn(130, 9, dtype=torch.float64)
    up.weight.data[:, 0], x[:, 0] = shift, 1
    x[5] = 0  # a token with no active unit
    ours = sparse_relu.feed_forward(x.requires_grad_(), up, down, 0.25)
    assert ("Sparse" in ours.grad_fn.name()) == sparse
    assert_same(ours, down(up(x).relu() * 0.75), [x, up.weight, down.weight])
