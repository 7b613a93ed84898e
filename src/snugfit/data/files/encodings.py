"""Finding a table's encoding: UTF-8, UTF-16 or Windows-1252, or else the user must say.

charset-normalizer cannot stand in, even when limited to these three. It takes some short UTF-8
tables for Windows-1252, which garbles them, and finds no match for some Western ones.
"""

import codecs
import re

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.data.files.text_file import TextFile

_SAMPLE_BYTES = 1 << 22
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")
# In Western text an accented letter stands among plain ones. In other scripts they come in runs.
_HIGH, _RUN = re.compile(rb"[\x80-\xff]"), re.compile(rb"[\x80-\xff]{3,}")


def find_encoding(file: TextFile) -> str | None:
    """Detect a file's encoding. Return None for UTF-8, and for UTF-16 with a byte-order mark.

    It reads the whole file, since one byte may decide.
    """
    head = next(file.blocks(), b"")
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) or head[:3] == codecs.BOM_UTF8:
        return None
    zeros = [head[side:2000:2].count(0) / max(len(head[side:2000:2]), 1) for side in (0, 1)]
    if max(zeros) > 0.5 and min(zeros) < 0.05:
        return "utf-16-be" if zeros[0] > zeros[1] else "utf-16-le"
    if b"\0" in head or (sample := _non_utf8_sample(file)) is None:
        return None
    if sum(map(len, _RUN.findall(sample))) > len(_HIGH.findall(sample)) / 3:
        raise UserError(
            f"{file.name} is neither UTF-8 nor Western European text.\nSave it as UTF-8, or name "
            "its encoding, as in --encoding cp1251 or --encoding shift_jis."
        )
    log.warning(f"{file.name} is not UTF-8. Reading it as Windows-1252; if not, pass --encoding.")
    return "cp1252"


def _non_utf8_sample(file: TextFile) -> bytes | None:
    """Return a sample that starts at the first block that is not valid UTF-8.

    Return None if the file is UTF-8, or is so but for a few bytes.
    """
    decoder, sample, letters = codecs.getincrementaldecoder("utf-8")(), bytearray(), 0
    for block in file.blocks():
        if not sample:
            pending = decoder.getstate()[0]
            try:
                letters += len(block) - len(decoder.decode(block))
                continue
            except UnicodeDecodeError:
                sample, letters = bytearray(pending), letters - len(pending)
        sample += block
        if len(sample) > _SAMPLE_BYTES:
            break
    sample += b"" if sample else decoder.getstate()[0]
    letters += len(_UTF8_LETTER.findall(sample))
    faults = bytes(sample).decode("utf-8", "replace").count("\ufffd")
    # A mixture is refused later, at the line of its first fault.
    return bytes(sample) if faults > 10 * letters else None
