"""`snugfit predict` and `snugfit.load`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from snugfit.core.console import progress
from snugfit.core.errors import UserError, counted
from snugfit.data.columns import Columns
from snugfit.data.source import Row, cell_text, open_source
from snugfit.data.tables import Data
from snugfit.jobs.options import ModelOptions, PredictOptions
from snugfit.jobs.parsing import PathLike, parse, with_config
from snugfit.jobs.trained import Trained, find_trained

Text = str | Sequence[str]  # one text, or the two of a pair


class Predictor:
    """A model, loaded once. Several threads may use it at the same time.

    Attributes:
        labels: Its labels, in the order of its logits. A model that fills masks has none.
    """

    def __init__(self, trained: Trained, options: ModelOptions) -> None:
        self.labels = trained.labels
        self._texts_in_row = len(trained.columns.text)
        self._predict = _loaded(trained, options)

    def predict(self, texts: str | Iterable[Text]) -> list[Any]:
        """A dict for each text or (first, second) pair, in order.

        A classifier's has "label" and "score". A pre-trained model's has "text", in which each
        [MASK] is filled, and "masks".
        """
        rows = _rows([texts] if isinstance(texts, str) else texts, self._texts_in_row)
        return [prediction for chunk in self._predict(rows) for prediction in chunk]


def load(path: PathLike, **options: Any) -> Predictor:
    """Load a run's folder, or the folder or hub name of any stock classifier or masked LM.

    Args:
        options: `device`, `precision`, `max_length`, `micro_batch_tokens` and `allow_pickle`.
    """
    settings = parse(ModelOptions, with_config(options, None))
    return Predictor(find_trained(path, settings, to_fill=True), settings)


def predict(
    model: PathLike, data: Data | None, inputs: Sequence[str], options: PredictOptions
) -> Iterator[list[Any]]:
    """Stream predictions for the rows of `data`, or else for texts from the command line."""
    trained = find_trained(model, options, to_fill=True)
    rows: Iterable[Row]
    if data is not None:
        given = Columns(options.text)
        rows = open_source(
            data, given, trained.columns, header=options.header, labelled=False
        ).rows()
    else:
        size = len(trained.columns.text) or 1
        rows = list(_rows((inputs[at : at + size] for at in range(0, len(inputs), size)), size))
    chunks = _loaded(trained, options)(rows)
    with progress("Predicting", None, "rows") as advance:
        for chunk in chunks:
            yield chunk
            advance(len(chunk))


def _loaded(
    trained: Trained, options: ModelOptions
) -> Callable[[Iterable[Row]], Iterator[list[Any]]]:
    return (trained.load(options) if trained.labels else trained.load_pretrained(options)).predict


def _rows(texts: Iterable[Text], size: int) -> Iterator[Row]:
    """`size` is how many texts the model takes in a row, or 0 if that is not known."""
    if hasattr(texts, "keys") and not hasattr(texts, "tolist"):  # would give its column names
        raise UserError('Pass the texts themselves, such as data["text"], not the whole table.')
    for number, item in enumerate(texts, 1):
        parts = item if isinstance(item, list | tuple) else [item]
        if len(parts) not in ((size,) if size else (1, 2)):
            how = (
                "Give a (first, second) pair, or --input twice." if size != 1 else "Give only one."
            )
            takes = counted(size, "text") if size else "one text or two"
            raise UserError(
                f"Input {number} has {counted(len(parts), 'text')}, but the model takes {takes}. "
                + how
            )
        try:
            yield Row(tuple(map(cell_text, parts)), "", 0, number)
        except ValueError as error:
            raise UserError(f"Input {number}: {error}") from None
