"""The head's logistic regression, against its gradient worked out by hand."""

import pytest
import torch

from snugfit.tasks import warm_start


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("regress", "limit"),
    [(warm_start._regress_quickly, 1e-2), (warm_start._regress_precisely, 1e-5)],
)
def test_the_fit_ends_where_the_penalised_loss_is_flat(regress, limit, soft):
    torch.manual_seed(0)
    inputs, weights = torch.randn(90, 8) @ torch.randn(8, 8), torch.rand(90) + 0.5
    chances = (inputs @ torch.randn(8, 3)).softmax(1)
    chances = chances if soft else torch.eye(3)[chances.argmax(1)]
    classes, penalty = chances if soft else chances.argmax(1), 3.0

    fitted = regress(inputs, classes, weights, penalty, torch.randn(3, 8))

    errors = (inputs @ fitted.T).softmax(1) - chances
    gradient = ((errors.T * weights) @ inputs + penalty * fitted) / len(inputs)
    assert gradient.abs().max() < limit
