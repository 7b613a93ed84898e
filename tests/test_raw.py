"""Raw files to documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import textwrap
from xml.sax.saxutils import escape

import pyarrow as pa
import pytest
import texts
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from snugfit import UserError
from snugfit.data.corpus.ledger import Counts
from snugfit.data.corpus.worker import documents_of
from snugfit.data.raw import blocks
from snugfit.data.raw.blocks import Reading, open_raw
from snugfit.data.raw.formats import FORMATS
from snugfit.data.raw.records import Block
from snugfit.data.raw.sources import find_sources

SENTENCES = texts.documents(60)
LINES = [" ".join(document) for document in SENTENCES]
PARAGRAPHS = ["\n".join(LINES[at : at + 3]) for at in range(0, 60, 3)]
TITLED = [f"Title {number}\n{text}" for number, text in enumerate(PARAGRAPHS)]


def read(path, **reading):
    found, total = [], Counts()
    for file in find_sources(path):
        for block, _ in open_raw(file, Reading(**reading)).blocks:
            documents, counts = documents_of(block)
            found, total = found + [text.decode() for text in documents], total + counts
    return found, total


def page(text, namespace=0, extra=""):
    body = f'<revision><text xml:space="preserve">{escape(text)}</text></revision>'
    return f"<page>\n<title>T</title><ns>{namespace}</ns>{extra}{body}\n</page>\n"


def dump(*pages):
    names = '<namespace key="6" case="first-letter">Datei</namespace>'
    return f'<mediawiki xmlns="x">\n<siteinfo>{names}</siteinfo>\n{"".join(pages)}</mediawiki>\n'


def as_csv(rows):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue()


LAYOUTS = {
    "lines": ("\n".join(LINES), LINES),
    "paragraphs": ("\n \n\n".join(PARAGRAPHS), PARAGRAPHS),
    "sentences": ("\n\n".join(map("\n".join, SENTENCES)), list(map("\n".join, SENTENCES))),
    "jsonl": ("".join(json.dumps({"id": 1, "text": t}) + "\n" for t in PARAGRAPHS), PARAGRAPHS),
    "csv": (as_csv([("id", "text"), *enumerate(PARAGRAPHS)]), PARAGRAPHS),
    "wikiextractor": ("".join(f'<doc id="1" title="x">\n{t}\n\n</doc>\n' for t in TITLED), TITLED),
    "mediawiki": (dump(*map(page, PARAGRAPHS)), PARAGRAPHS),
    "wikitext": (
        "".join(f" \n = Title {n} = \n \n {text} \n" for n, text in enumerate(PARAGRAPHS)),
        TITLED,
    ),
}
SAVINGS = {
    "plain": str.encode,
    "CRLF and a mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gz": lambda text: gzip.compress(text.encode()),
    "bz2 in two streams": lambda text: b"".join(
        bz2.compress(part.encode()) for part in (text[:999], text[999:])
    ),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


def save(folder, layout, saving="plain"):
    path = folder / ("data.csv" if layout == "csv" else "data")
    path.write_bytes(SAVINGS[saving](LAYOUTS[layout][0]))
    return path


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_however_it_is_saved(layout, saving, tmp_path):
    path = save(tmp_path, layout, saving)
    found, counts = read(path)
    assert [text.replace("\r", "") for text in found] == LAYOUTS[layout][1]
    assert not counts.skipped
    assert next(open_raw(find_sources(path)[0], Reading()).blocks)[0].format == layout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_documents_do_not_depend_on_where_blocks_end(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(blocks, "_HEAD_BYTES", 257)  # so that some CR and its LF are read apart
    path = save(tmp_path, layout, "plain" if layout == "csv" else "CRLF and a mark")
    shares = [share for _, share in open_raw(find_sources(path)[0], Reading(layout)).blocks]
    assert len(shares) > 4
    assert max(shares[:-1]) < shares[-1] == 1
    assert read(path, format=layout)[0] == LAYOUTS[layout][1]


def test_a_hard_wrapped_book_is_one_document_of_whole_paragraphs(tmp_path):
    (tmp_path / "book.txt").write_text("\n\n".join(textwrap.fill(line, 70) for line in LINES))
    assert read(tmp_path / "book.txt")[0] == ["\n".join(LINES)]


def test_a_stray_blank_line_does_not_join_documents(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([*LINES, "", *LINES]))
    assert read(tmp_path / "a.txt") == (LINES * 2, Counts(0, 0, 0, {"empty": 1}, {"empty": 61}))


@pytest.mark.parametrize("text", [" ".join(LINES), "好" * 5000])
def test_a_giant_document_is_divided_and_loses_nothing(text, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 500)
    monkeypatch.setattr(blocks, "_HEAD_BYTES", 256)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    found, counts = read(tmp_path / "a.txt")
    assert "".join(found) == text
    assert counts.divided == len(found) - 1 > 3


def test_parquet_with_any_column(tmp_path):
    titles, bodies = ["A", "B", None, "C", "D"], ["one", None, None, "two", "three"]
    table = pa.table({"title": titles, "body": bodies, "n": range(5)})
    parquet.write_table(table, tmp_path / "part-0")
    found, counts = read(tmp_path / "part-0", text=("title", "body"))
    assert (found, counts.skipped) == (["A\none", "B", "C\ntwo", "D\nthree"], {"without text": 1})
    with pytest.raises(UserError, match=r'could be any of "title", "body"\.\n.*--text'):
        read(tmp_path / "part-0")


def test_bad_records_are_counted_with_their_first_line(tmp_path):
    lines = [b'{"text": "a"}', b"{oops", b'{"id": 1}', b'{"text": "caf\xe9"}', b'{"text": " "}']
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([*lines, b'{"text": "\\ud800"}', b"[1]"]))
    found, counts = read(tmp_path / "a.jsonl")
    assert found == ["a"]
    assert counts.skipped == {"malformed": 2, "without text": 1, "not UTF-8": 2, "empty": 1}
    assert counts.first_skipped == {"malformed": 2, "without text": 3, "not UTF-8": 4, "empty": 5}


def test_a_dump_gives_the_prose_of_its_articles(tmp_path):
    markup = (
        "{{Infobox|a=1}}__NOTOC__\n'''Tin''' ({{IPA|x}}) is a [[chemical element|metal]]."
        "<ref name=a>Smith {{cite}}</ref><!-- note --> [[Datei:a.png|thumb|A [[bar]]]]\n"
        "== Uses ==\n{| class=wikitable\n|-\n| cell\n|}\n"
        "* [[Can]]s&nbsp;and [http://example.org foil]\n[[Category:Metals]]\n[[fr:Étain]]"
    )
    others = page("x", extra='<redirect title="T" />'), page("talk", namespace=1), page("")
    (tmp_path / "dump").write_text(dump(page(markup), *others), encoding="utf-8")
    found, counts = read(tmp_path / "dump")
    assert found == ["Tin is a metal.\nUses\nCans and foil"]
    assert counts.skipped == {"redirect": 1, "not an article": 1, "empty": 1}


def test_wikitext_loses_its_marks_and_a_formula_is_no_title(tmp_path):
    text = " \n = Tin = \n \n well @-@ known 1 @.@ 5 \n = k = \n \n = = Uses = = \n \n cans \n"
    (tmp_path / "wiki.raw").write_text(text)
    assert read(tmp_path / "wiki.raw")[0] == ["Tin\nwell-known 1.5\nk\nUses\ncans"]


@pytest.mark.parametrize("saving", ["gz", "bz2 in two streams", "xz", "zstd"])
def test_a_cut_archive_is_named(saving, tmp_path):
    path = save(tmp_path, "lines", saving)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"Cannot read .*data: .*\n.*whole"):
        read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"\0\1\2\0" * 9, "is not text"),
        (b"x" * 257 + b"ustar", "tar archive"),
        (b'[\n  {"text": "a"}\n]', "one JSON value"),
        (b"PAR1 and no more", "Cannot read"),
        (dump(page("a"))[:-20].encode(), "stops before the end"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a")


def test_folders_are_searched_to_any_depth_and_each_file_counts_once(tmp_path, said):
    for name in ("AA/wiki_00", "AB/wiki_00", "README.md", ".git/config", "_SUCCESS", "out/x"):
        texts.write_lines(tmp_path / name, 1)
    for data in (tmp_path, [tmp_path / "A*", tmp_path / "AA/wiki_00"]):
        found = [file.path[-10:] for file in find_sources(data, skipping=tmp_path / "out")]
        assert found == ["AA/wiki_00", "AB/wiki_00"]
    assert 'not reading "config", "README.md", "_SUCCESS"' in said()


_PIECES = [
    "<page>",
    "</page>",
    "<text>",
    "</text>",
    "<doc ",
    "</doc>",
    "\n",
    " = ",
    "{{",
    "[[",
    "]]",
]


@given(
    name=st.sampled_from([name for name, kind in FORMATS.items() if kind.boundary]),
    pieces=st.lists(st.sampled_from(_PIECES).map(str.encode) | st.binary(max_size=6), max_size=30),
)
def test_no_bytes_upset_a_parser(name, pieces):
    documents, _ = documents_of(Block(name, b"".join(pieces), keys=("text",)))
    assert all(text.decode().strip() for text in documents)


@pytest.mark.real
@pytest.mark.parametrize(
    ("path", "documents", "redirects"),
    [
        ("wikitext-2-raw/wiki.test.raw", 60, 0),
        ("wikitext-2-raw/wiki.valid.raw", 60, 0),
        ("wikiextractor/doc", 178, 0),
        ("wikiextractor/json", 35, 0),
        ("mediawiki_dump/enwiki-latest*", 206, 100),
        ("mediawiki_dump/enwiki-table*", 5, 0),
        ("mediawiki_dump/bgwiki*", 3, 0),
    ],
)
def test_the_shared_files_give_their_published_counts(path, documents, redirects, shared):
    found, counts = read(shared / path)
    assert len(found) + sum(counts.skipped.values()) == documents
    assert set(counts.skipped) <= {"redirect", "not an article", "empty"}
    assert redirects - 1 <= counts.skipped.get("redirect", 0) <= redirects  # one is no article
    marks = ("<ref", "{{", "thumb|") if "dump" in path else ("<doc ", "</doc>", " @-@ ")
    assert not any(mark in text for text in found for mark in marks)
