"""Matrix Market files.

SciPy parses the numbers. It reads `1,5` as 1, ignores surplus columns, pads a short triangle with zeros and
crashes on some line ends, so it only ever sees lines that were checked here, under a header written here.
"""

from __future__ import annotations

import io
import itertools
import re
from typing import IO, NamedTuple

import numpy as np

from .._util.arrays import Array, ragged_range
from .._util.checks import as_shape
from ..operator import Operator
from ._entries import Listing, matrix_operator, without_repeats
from ._request import Request
from ._text import decode, quoted

BANNER = r"\s*(?:```\w*\s+)?%%?\s*matrixmarket\b"
_NUMBER = r"-?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:inf(?:inity)?|nan))"
_VALUES = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


class _Header(NamedTuple):
    dense: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    n_entries: int
    line: int  # that of the sizes


def read(data: bytes, request: Request) -> Operator:
    text = decode(data, request, has_labels=False)
    header, end = _header(text, request)
    body = _checked_body(text[end:] + "\n", header)

    def place(entry: int) -> str:
        found = next(itertools.islice(re.finditer(r"\n[ \t]*\S", body), int(entry), None))
        return f"line {header.line + body.count(chr(10), 0, found.end())}"

    listing = Listing(header.shape, *_parse(body, header), place)
    infinite = ~np.isfinite(listing.weights())
    if infinite.any() and not re.search("(?i)inf|nan", body):
        raise ValueError(
            f"The value at {place(int(infinite.argmax()))} is too large for a float. Correct it."
        )
    if header.dense:
        listing = listing.take(np.flatnonzero(listing.weights()))
    listing = without_repeats(listing, request)
    if header.symmetry == "general":
        return matrix_operator(listing, request.symmetric)
    return _from_triangle(listing, header, request)


def _header(text: str, request: Request) -> tuple[_Header, int]:
    banner = re.match(BANNER + r"(.*)", text, re.IGNORECASE)
    if banner is None:
        raise ValueError(
            f"Line 1 of a Matrix Market file starts with %%MatrixMarket, but this one is "
            f"{quoted(text[:200].partition(chr(10))[0])}. For a list of edges, pass format='edges'."
        )
    words = banner[1].lower().split()
    choices = (("matrix",), ("coordinate", "array"), _VALUES, _SYMMETRIES)
    known = len(words) == 4 and all(word in choice for word, choice in zip(words, choices, strict=True))
    if not known or words[1:3] == ["array", "pattern"]:
        raise ValueError(
            f"Line 1 must name 'matrix', a layout (coordinate, array), a field (real, integer, complex, or "
            f"pattern for coordinates) and a symmetry ({', '.join(_SYMMETRIES)}), but has "
            f"{quoted(banner[1].strip())}. Correct it."
        )
    _, layout, field, symmetry = words
    found = re.compile(r"\n[^\S\n]*([^%\s].*)").search(text, banner.end())
    if found is None:
        raise ValueError("The file ends before the line that gives the matrix's size. Get the file again.")
    line, dense = text.count("\n", 0, found.end()) + 1, layout == "array"
    sizes = found[1].partition("%")[0].split()
    if len(sizes) != 3 - dense or not all(re.fullmatch("[0-9]{1,30}", size) for size in sizes):
        raise ValueError(
            f"Line {line} must give the numbers of rows, columns{'' if dense else ' and entries'}, but is "
            f"{quoted(found[1])}. Correct it."
        )
    m, n = int(sizes[0]), int(sizes[1])
    if symmetry != "general" and m != n:
        raise ValueError(f"A {symmetry} matrix is square, but line {line} gives {m} by {n}. Correct it.")
    triangle = n * (n - 1) // 2 + (0 if symmetry == "skew-symmetric" else n)
    count = int(sizes[2]) if not dense else m * n if symmetry == "general" else triangle
    request.allow_shape((m, n))
    request.allow(8 * count, f"The {count} entries that line {line} announces")
    return _Header(dense, field, symmetry, as_shape((m, n)), count, line), found.end()


def _checked_body(body: str, header: _Header) -> str:
    """The lines after the sizes, each after a line end, in the one spelling that SciPy reads correctly."""
    fields = ["[0-9]{1,18}"] * (0 if header.dense else 2) + [_NUMBER] * _VALUES[header.field]
    misfit = re.compile(r"\n(?![ \t]*+(?:" + r"[ \t]++".join(fields) + r"[ \t]*+)?\n|\Z)(.*)", re.ASCII)
    if misfit.search(body):
        # Comments, odd spaces, plus signs and Fortran's exponents.
        body = re.sub(r"%.*|(?<=\n)```|(?<=\s)\+(?=[0-9.])", "", body.replace("\u2212", "-"))
        body = re.sub(r"(?<=[0-9.])[dD](?=[-+]?[0-9])", "e", re.sub(r"[^\S\n \t]", " ", body))
        if found := misfit.search(body):
            parts = [] if header.dense else ["a row", "a column"]
            parts += [[], ["a value"], ["a real part", "an imaginary part"]][_VALUES[header.field]]
            raise ValueError(
                f"Line {header.line + body.count(chr(10), 0, found.end())} is {quoted(found[1])}, but an entry "
                f"of this {header.field} matrix is {', '.join(parts)}, with a point for decimals. Correct it."
            )
    count = body.count("\n") - len(re.findall(r"\n(?=[ \t]*+(?:\n|\Z))", body))
    if count != header.n_entries:
        advice = "It seems cut short; get it again." if count < header.n_entries else "Correct that line."
        raise ValueError(
            f"Line {header.line} announces {header.n_entries} entries, but the file has {count}. {advice}"
        )
    return body


def _parse(body: str, header: _Header) -> tuple[Array, Array, Array | None]:
    """The entries in the order of the file, with no mirror images."""
    from scipy.io import mmread

    field, (m, n), count = (
        ("pattern", "real", "complex")[_VALUES[header.field]],
        header.shape,
        header.n_entries,
    )
    if not count:
        return (
            np.zeros(0, np.int64),
            np.zeros(0, np.int64),
            np.zeros(0, complex if field == "complex" else float),
        )
    layout, sizes = ("array", f"{count} 1") if header.dense else ("coordinate", f"{m} {n} {count}")
    padding = "%\n" * (header.line - 2)  # keeps SciPy's line numbers right
    content = f"%%MatrixMarket matrix {layout} {field} general\n{padding}{sizes}{body.rstrip()}\n"
    try:
        matrix = mmread(io.BytesIO(content.encode()), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"{str(error).rstrip('.')}. Rows run from 1 to {m} and columns from 1 to {n}; correct that line."
        ) from None
    if not header.dense:
        values = None if field == "pattern" else matrix.data
        return matrix.row.astype(np.int64), matrix.col.astype(np.int64), values
    if header.symmetry == "general":
        cols, rows = np.divmod(np.arange(count), m)
        return rows, cols, matrix.ravel()
    below = int(header.symmetry == "skew-symmetric")
    cols, steps = ragged_range(n - below - np.arange(n))
    return cols + below + steps, cols, matrix.ravel()


def _from_triangle(listing: Listing, header: _Header, request: Request) -> Operator:
    group, first = listing.groups(unordered=True)
    if len(first) < len(group):
        late = int((first[group] != np.arange(len(group))).argmax())
        raise ValueError(
            f"A {header.symmetry} file lists one of each mirrored pair, but {listing.place(late)} mirrors "
            f"{listing.place(first[group[late]])}. Remove one, or change line 1 to 'general'."
        )
    skew, values = header.symmetry == "skew-symmetric", listing.weights()
    conjugate = header.symmetry == "hermitian" and header.field == "complex"
    diagonal = listing.rows == listing.cols
    if skew or conjugate:
        wrong = diagonal & ((values if skew else values.imag) != 0)
        if wrong.any():
            raise ValueError(
                f"The diagonal of a {header.symmetry} matrix is {'zero' if skew else 'real'}, but "
                f"{listing.place(int(wrong.argmax()))} has {values[wrong][0]}. Correct it, or line 1."
            )
    off = np.flatnonzero(~diagonal)
    if request.symmetric is None and not conjugate:
        return matrix_operator(listing.take(off) if skew else listing, not skew, skew=skew)
    images = -values[off] if skew else values[off].conj() if conjugate else values[off]
    whole = listing.take(np.concatenate([np.arange(len(values)), off]))._replace(
        rows=np.concatenate([listing.rows, listing.cols[off]]),
        cols=np.concatenate([listing.cols, listing.rows[off]]),
        values=np.concatenate([values, images]),
    )
    return matrix_operator(whole, request.symmetric)


def write(stream: IO[bytes], W: Operator) -> None:
    from scipy.io import mmwrite

    matrix, pattern = W.to_scipy().tocoo(), W.pattern
    matrix = matrix.astype(np.result_type(matrix.dtype, np.float64))
    symmetry = "general"
    if pattern.shape[0] == pattern.shape[1]:
        own, mirror = pattern.fingerprint, pattern.T
        if mirror.fingerprint == own:
            symmetry = "symmetric"
        elif (matrix.row != matrix.col).all() and mirror.scale(-1.0).fingerprint == own:
            symmetry = "skew-symmetric"
    content = io.BytesIO()  # SciPy seeks, which a compressing stream cannot
    if matrix.nnz:
        mmwrite(content, matrix, symmetry=symmetry)
    else:
        field, (m, n) = "complex" if W.dtype.is_complex else "real", pattern.shape
        content.write(f"%%MatrixMarket matrix coordinate {field} general\n{m} {n} 0\n".encode())
    stream.write(content.getbuffer())
