import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from snugfit.core.examples import Examples, Ragged
from snugfit.tasks.classify import Classify, balanced_weights


def tally(task, true, outputs):
    columns = tiny.examples([1] * len(true)).columns
    return task.tally(outputs, Examples(columns | {"class": Ragged.from_scalars(np.array(true))}))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(size=st.integers(2, 5), rows=st.integers(1, 40), seed=st.integers(0, 999))
def test_metrics_equal_scikit_learns(size, rows, seed):
    rng = np.random.default_rng(seed)
    true, chances = rng.integers(0, size, rows), rng.dirichlet(np.ones(size), rows)
    predicted = chances.argmax(1)
    expected = {
        "loss": metrics.log_loss(true, chances, labels=range(size)),
        "accuracy": metrics.accuracy_score(true, predicted),
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
        "matthews": metrics.matthews_corrcoef(true, predicted),
    }
    if size == 2:
        expected["f1"] = metrics.f1_score(true, predicted)
    task = Classify(tuple("abcde"[:size]))
    assert task.metrics(tally(task, true, np.log(chances))) == pytest.approx(expected)


def test_balanced_weights_equal_scikit_learns():
    expected = compute_class_weight("balanced", classes=np.arange(3), y=[0] * 90 + [1] * 9 + [2])
    assert balanced_weights([90, 9, 1]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("true", "predicted", "verdict"),
    [
        ([0, 0, 1], [1, 1, 1], 'predicts "b" for every row'),
        ([0, 0, 1], [0, 1, 1], 'always answering "a"'),
        ([0, 0, 1], [0, 0, 1], None),
        ([0, 0, 0], [0, 0, 0], None),
    ],
)
def test_a_useless_model_is_recognised(true, predicted, verdict):
    task = Classify(("a", "b"))
    found = task.collapse(tally(task, true, np.eye(2)[predicted]))
    assert found is None if verdict is None else verdict in found
