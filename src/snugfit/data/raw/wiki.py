"""Parsers for Wikipedia in three formats: XML dumps, WikiExtractor's output and WikiText."""

import html
import re
from collections.abc import Iterator
from typing import Any

from snugfit.data.raw.records import EMPTY, MALFORMED, NOT_ARTICLE, REDIRECT, Block, Record, Skip

# A title has blank lines around it. A formula that only looks like one has not.
_TITLE = r"(?= = [^=\n][^\n]* = ?\n ?\n)"
WIKITEXT_BOUNDARY = re.compile((r"\n ?\n" + _TITLE).encode())
_WIKITEXT_HEADING = re.compile(r"^ (?:= )+([^=\n].*?)(?: =)+ ?$", re.MULTILINE)
_WIKITEXT_MARK = re.compile(r" @([-.,])@ ")

_ARTICLE = re.compile(r"^<doc [^\n]*\n(.*?)^</doc>$", re.MULTILINE | re.DOTALL)
_TEXT = re.compile(r"<text\b[^>]*(?<!/)>([^<]*)</text>")
_NAMESPACE = re.compile(r"<ns>(-?\d+)</ns>")
_FILES_AND_CATEGORIES = re.compile(r'<namespace key="(?:-2|6|14)"[^>]*>([^<]+)<')
_NOT_PROSE = {"ref", "references", "table", "gallery", "math", "timeline", "imagemap", "score"}
_QUOTE_MARKUP = re.compile(r"'{2,}")
# What is left of switches such as __NOTOC__, of tables that do not parse, and of the brackets
# around a template.
_LEFTOVERS = re.compile(r"__[A-Z]+__|^[ \t]*(?:\{\||[|!]).*| ?\([\s,;]*\)", re.MULTILINE)
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*")


def wikitext(block: Block) -> Iterator[Record]:
    line = block.first_line
    for part in re.split(rf"(\n ?\n){_TITLE}", block.text()):
        if part.strip():
            yield line, _tidy(_WIKITEXT_MARK.sub(r"\1", _WIKITEXT_HEADING.sub(r"\1", part)))
        line += part.count("\n")


def extracted(block: Block) -> Iterator[Record]:
    line = block.first_line
    for part in re.split(r"^(?=<doc )", block.text(), flags=re.MULTILINE):
        article = _ARTICLE.match(part)
        if article:
            text = _tidy(article[1]).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
            only_title = "\n" not in text and f'title="{text}"' in html.unescape(part)
            yield line, EMPTY if only_title else text
        if (rest := part[article.end() if article else 0 :]).strip():
            yield line + part.count("\n") - rest.lstrip().count("\n"), MALFORMED
        line += part.count("\n")


def hidden_namespaces(head: str) -> tuple[str, ...]:
    """Return a dump's own names for files and categories, whose links are not text."""
    names = ["File", "Image", "Media", "Category", *_FILES_AND_CATEGORIES.findall(head)]
    return tuple(name.casefold() for name in names)


def dump(block: Block) -> Iterator[Record]:
    before, *pages = block.text().split("<page>")
    line = block.first_line + before.count("\n")
    for page in pages:
        yield line, _page(page, block.keys)
        line += page.count("\n")


def _page(page: str, hidden: tuple[str, ...]) -> str | Skip:
    # Inside a page every "<" of the text is escaped, so patterns can find the elements safely.
    import mwparserfromhell

    namespace, revisions = _NAMESPACE.search(page), _TEXT.findall(page)
    if "</page>" not in page:
        return MALFORMED
    if namespace and namespace[1] != "0":
        return NOT_ARTICLE
    if "<redirect" in page:
        return REDIRECT
    if not revisions:
        return EMPTY
    # Unbalanced bold and italics would derail the parser, and mean nothing here.
    markup = _QUOTE_MARKUP.sub("", html.unescape(revisions[-1]))
    try:
        text = _prose(mwparserfromhell.parse(markup, skip_style_tags=True), hidden)
    except (mwparserfromhell.parser.ParserError, RecursionError, ValueError):
        return MALFORMED
    return _tidy(_LEFTOVERS.sub("", text))


def _prose(code: Any, hidden: tuple[str, ...]) -> str:
    """Extract the text that a reader sees, without templates, notes, tables and pictures."""
    from mwparserfromhell import nodes, wikicode

    parts = []
    for node in code.nodes:
        if isinstance(node, nodes.Tag):
            name = str(node.tag).strip().casefold()
            if name == "br":
                parts.append(" ")
            elif name not in _NOT_PROSE and node.contents is not None:
                parts.append(_prose(node.contents, hidden))
        elif isinstance(node, nodes.Wikilink):
            prefix, colon, _ = str(node.title).strip().partition(":")
            translation = node.text is None and _LANGUAGE.fullmatch(prefix)
            if not (colon and (prefix.casefold() in hidden or translation)):
                parts.append(_prose(node.text or node.title, hidden))
        elif isinstance(node, nodes.Heading):
            parts.append(_prose(node.title, hidden))
        else:
            parts.append(wikicode.Wikicode([node]).strip_code(collapse=False))
    return "".join(parts)


def _tidy(text: str) -> str:
    """Normalize whitespace: one paragraph on each line, with single spaces."""
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))
