"""The head's logistic regression, against its gradient worked out by hand."""

from types import SimpleNamespace

import pytest
import torch

from snugfit.data.schema.rows import Row
from snugfit.jobs.inference.scoring import RunnerInfo, Scorer
from snugfit.tasks import warm_start
from snugfit.tasks.supervised.classify import Classify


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


def fitted_head(features, classes, labels):
    output = torch.nn.Linear(features.shape[1], labels)
    model = SimpleNamespace(output=output, adapt_head=lambda features: features)
    warm_start.fit_head(model, features, classes, torch.ones(len(classes)), scale=1)
    return output.requires_grad_(False)


def test_class_means_do_about_as_well_as_the_regression(monkeypatch):
    torch.manual_seed(0)
    classes = torch.arange(1200) % 40
    features = (torch.randn(40, 16)[classes] + torch.randn(1200, 16)) @ torch.randn(16, 16) + 3

    def loss():
        head = fitted_head(features[:400], classes[:400], labels=41)  # one has no row
        return torch.nn.functional.cross_entropy(head(features[400:]), classes[400:])

    regressed = loss()
    monkeypatch.setattr(warm_start, "_MOST_NUMBERS", 0)
    assert regressed != loss() < 1.1 * regressed


def test_50_000_labels_need_no_matrix_of_rows_by_labels(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delattr(warm_start, "minimise")  # which would take 10 GB
    features = torch.randn(50_000, 32)
    head = fitted_head(features, torch.arange(50_000), labels=50_000)
    assert head(features[:100]).argmax(1).tolist() == list(range(100))


@pytest.mark.parametrize(("labels", "rows"), [(77, 1024), (50_000, 84)])
def test_fewer_rows_are_scored_at_once_when_there_are_very_many_labels(labels, rows):
    info = RunnerInfo(Classify(tuple(map(str, range(labels)))), 128, "cpu")
    scorer = Scorer(info, lambda chunks: ((chunk, (chunk.rows, {})) for chunk in chunks))
    assert max(map(len, scorer.predict([Row(("a",), None, 0, 0)] * 2000))) == rows
