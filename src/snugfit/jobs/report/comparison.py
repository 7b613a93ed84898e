"""The report's comparison of a search model with its baselines."""

from snugfit.jobs.inference.against import in_words
from snugfit.jobs.report.findings import Findings
from snugfit.tasks.metrics.uncertainty import permutation_test
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.task import MetricState

_TITLES = {"trained": "Trained", "model": "This model", "start": "Start model", "bm25": "BM25"}
_SHOWN_QUERIES = 10


def comparison(task: Search, states: dict[str, MetricState]) -> Findings:
    """Tabulate each state's metrics, and list the queries on which the first two differ most."""
    ours, other, *_ = states
    pairs = zip(states[ours]["each"], states[other]["each"], strict=True)
    changes = [(query, old["ndcg_10"], new["ndcg_10"]) for (query, new), (_, old) in pairs]
    changes.sort(key=lambda change: -abs(change[2] - change[1]))
    sides = {
        "better": [change for change in changes if change[2] > change[1]],
        "worse": [change for change in changes if change[2] < change[1]],
    }
    table = {_TITLES[name]: task.metrics(state) for name, state in states.items()}
    found = {
        "table": table,
        "metrics": [name for name in table[_TITLES[ours]] if name != "loss"],
        "queries": states[ours]["queries"],
        "compared": len(changes),
        "titles": (_TITLES[other], _TITLES[ours]),
        "changes": {name: (len(x), x[:_SHOWN_QUERIES]) for name, x in sides.items()},
    }
    return {"search": found}


def verdicts(saved: MetricState, others: dict[str, MetricState]) -> Findings:
    """Test the saved model against each baseline that has its main metric."""
    own, found = saved.get("by_row"), []
    for name, state in others.items():
        if own and state is not saved and (theirs := state.get("by_row")):
            found.append(
                in_words(own, own.value - theirs.value, permutation_test(own, theirs), name)
            )
    return {"verdicts": found}
