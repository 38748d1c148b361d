"""From bytes to text, in whichever encoding and with whichever line ends it was saved."""

from __future__ import annotations

import codecs
import re

from ._request import Request

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def quoted(text: object) -> str:
    """A piece of a file, short enough for a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:77] + "..."


def evident_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark shows, or the zero bytes of UTF-16."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) > max(4 * min(even, odd), min(len(data), 2000) // 8):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def decode(data: bytes, request: Request, *, has_labels: bool = True) -> str:
    """The text, with `\\n` as its only line end. Without labels, only comments can be misspelt."""
    encoding = request.encoding or evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = len((data[: error.start].decode(encoding or "utf-8", "replace") + ".").splitlines())
        if encoding is not None or (has_labels and not _is_western(data)):
            raise ValueError(
                f"Line {line} is not {encoding or 'UTF-8'} text: it has the bytes "
                f"{data[error.start : error.start + 8]!r}. If this is a text file, pass its encoding=, such as "
                "'cp1252', 'cp1251', 'gbk' or 'shift_jis'."
            ) from None
        text = data.decode("cp1252", "replace")
        if has_labels:
            request.warnings.append(
                f"Line {line} is not UTF-8, so the file was read as Windows-1252. If its labels look wrong, pass "
                "encoding=."
            )
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if (place := text.find("\0")) >= 0:
        raise ValueError(
            f"Line {text.count(chr(10), 0, place) + 1} has a NUL character, so the file is damaged or is no text. "
            "Remove it, or pass the file's encoding= or format=."
        )
    if not text or text.isspace():
        raise ValueError("The file is empty. Export or download it again.")
    return text


def _is_western(data: bytes) -> bool:
    """Whether the other bytes stand alone, as accents do, and are no part of a file that is partly UTF-8."""
    return not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]", data)
