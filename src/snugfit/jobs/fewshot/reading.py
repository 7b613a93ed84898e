"""Opening a few-shot run's files, whose text columns a pattern may name."""

from dataclasses import replace

from snugfit.data.dataset.pool import Pool, open_pool, store_at
from snugfit.data.dataset.source import sample_of
from snugfit.data.files.finding import Data
from snugfit.data.readers.in_memory import InMemory
from snugfit.data.readers.tables import open_tables
from snugfit.data.schema.columns import Columns, Sample
from snugfit.data.schema.task_columns import choose_task
from snugfit.jobs.fewshot.prompts import Builtin
from snugfit.jobs.options import FewshotOptions
from snugfit.tasks.fewshot.patterns import is_alias, text_fields, unknown_field


def first_rows(data: Data, options: FewshotOptions, labelled: bool) -> Sample:
    if not labelled and store_at(data):
        return sample_of(InMemory(lambda: [{"text": ""}]))
    fields = (field.name for pattern in options.pattern for field in text_fields(pattern))
    expected = (*options.text, *filter(None, [options.label]), *fields)
    tables = open_tables(data, options.hints, expected, not labelled, "classify")
    return sample_of(tables[0], options.skip_bad_rows)


def wanted_columns(
    sample: Sample, options: FewshotOptions, builtin: Builtin | None, labelled: bool
) -> Columns:
    """Choose columns by --text, the built-in task or the patterns' fields. Others are inferred."""
    given = Columns(options.text, options.label)
    if builtin and not options.text and builtin.fits(sample):
        label = builtin.label if builtin.label in sample.columns else None
        return Columns(tuple(builtin.text), options.label or label)
    if options.text:
        return given
    named, needs_usual = dict[str, None](), False
    for template in (*options.pattern, *options.verbalizer):
        for field in text_fields(template):
            if column := sample.find(field.name):
                named[column] = None
            elif not is_alias(field.name):
                raise unknown_field(template, field.name, sample.columns)
            needs_usual = needs_usual or not column
    if named and needs_usual:
        others = replace(sample, columns=tuple(c for c in sample.columns if c not in named))
        usual = choose_task(others, "classify", given, Columns(), labelled)[1].text
        return replace(given, text=(*usual, *named))
    if len(sample.columns) == 1:  # which may be plain lines, and then has no name to ask for
        return given
    return replace(given, text=tuple(sorted(named, key=sample.columns.index)))


def open_like(
    data: Data, given: Columns, like: Sample | None, trained: Columns, options: FewshotOptions
) -> tuple[Pool, tuple[str, ...]]:
    """Open the pool, and name its text columns. `like` and `trained` describe any labelled rows."""
    if like is not None:
        # A column's number says nothing of a file that is laid out otherwise.
        is_alike = first_rows(data, options, labelled=False).columns == like.columns
        given = Columns(trained.text if is_alike and not trained.about else ())
    return open_pool(data, given, trained, "classify", options.hints)
