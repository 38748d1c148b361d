"""Matrix Market files. NumPy parses the numbers, since SciPy reads `1,5` as 1 and ignores surplus columns."""

from __future__ import annotations

import io
import itertools
import re
import warnings
from typing import IO

import numpy as np

from .._util.arrays import ragged_range
from .._util.checks import as_shape
from ..operator import Operator
from .disk import decode
from .edges import Listing, matrix_operator, with_given_labels, without_repeats
from .request import Request, quoted

BANNER = r"\s*(?:```\w*\s+)?%%?\s*matrixmarket\b"
_VALUES = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2, "pattern": 0}
_ENTRY = re.compile(r"\n[ \t]*[^%\s]")
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


def read(data: bytes, request: Request) -> Operator:
    text = decode(data, request, "replace")  # only comments hold other than numbers
    banner = re.match(BANNER + r"(.*)", text, re.IGNORECASE)
    if banner is None:
        raise ValueError(
            f"A Matrix Market file starts with %%MatrixMarket, but this one with {quoted(text[:40])}. For a list "
            "of edges pass format='edges', and skip_rows= up to the line of sizes if there is one."
        )
    words = banner[1].lower().split()
    choices = (("matrix",), ("coordinate", "array"), _VALUES, _SYMMETRIES)
    known = len(words) == 4 and all(word in choice for word, choice in zip(words, choices, strict=True))
    if not known or words[1:3] == ["array", "pattern"]:
        raise ValueError(
            f"Line 1 must name 'matrix', a format (coordinate, array), a field (real, integer, complex, or "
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
    skew = symmetry == "skew-symmetric"
    count = int(sizes[2]) if not dense else m * n if symmetry == "general" else n * (n + 1 - 2 * skew) // 2
    request.allow_shape((m, n))
    request.allow(8 * count, f"The {count} entries that line {line} announces")
    body = text[found.end() :]
    if not body.isascii():
        body = re.sub(r"[^\S\n]", " ", body).replace("−", "-")
    if "D" in body or "d" in body:  # Fortran's exponents
        body = re.sub(r"(?<=[0-9.])[dD](?=[-+]?[0-9])", "e", body)
    parts = [] if dense else [("row", "i8"), ("column", "i8")]
    parts += [("value", "f8"), ("imaginary part", "f8")][: _VALUES[field]]
    stream = io.BytesIO(body.encode())
    try:
        with warnings.catch_warnings():  # NumPy before 2.3 reads the index 1.5 as 1, and only warns
            warnings.filterwarnings("error", r"loadtxt\(\): Parsing an integer via a float")
            table = np.loadtxt(stream, parts, "%", ndmin=1) if _ENTRY.search(body) else np.zeros(0, parts)
    except ValueError:
        seen = stream.getvalue()[: stream.tell()].decode().rstrip("\n").split("\n")
        raise ValueError(
            f"Line {line + len(seen) - 1} is {quoted(seen[-1])}, but an entry of this {field} matrix has "
            f"{[name for name, _ in parts]}, with a point for decimals. Correct it."
        ) from None
    if len(table) != count:
        advice = "It seems cut short; get it again." if len(table) < count else "Correct that line."
        raise ValueError(f"Line {line} announces {count} entries, but the file has {len(table)}. {advice}")

    def place(entry: int) -> str:
        found = next(itertools.islice(_ENTRY.finditer(body), int(entry), None))
        return f"line {line + body.count(chr(10), 0, found.end())}"

    values = None if field == "pattern" else table["value"].astype(complex if field == "complex" else float)
    if values is not None and field == "complex":
        values.imag = table["imaginary part"]
    if not dense:
        rows, cols = table["row"] - 1, table["column"] - 1
    elif symmetry == "general":
        cols, rows = np.divmod(np.arange(count), max(m, 1))
    else:
        cols, steps = ragged_range(n - skew - np.arange(n))
        rows = cols + skew + steps
    for name, index, size in (("Row", rows, m), ("Column", cols, n)):
        if (outside := (index < 0) | (index >= size)).any():
            raise ValueError(
                f"{place(int(outside.argmax())).title()}: {name} index out of bounds, 1 to {size}. Correct it."
            )
    listing = Listing(as_shape((m, n)), rows, cols, values, place)
    if (infinite := np.isinf(listing.weights())).any() and not re.search("(?i)inf", body):
        raise ValueError(
            f"The value at {place(int(infinite.argmax()))} is too large for a float. Correct it."
        )
    listing = without_repeats(listing.take(np.flatnonzero(listing.weights())) if dense else listing, request)
    if symmetry == "general":
        return with_given_labels(matrix_operator(listing, request.symmetric), request)
    return with_given_labels(_from_triangle(listing, symmetry, request), request)


def _from_triangle(listing: Listing, symmetry: str, request: Request) -> Operator:
    group, first = listing.groups(unordered=True)
    if len(first) < len(group):
        late = int((first[group] != np.arange(len(group))).argmax())
        raise ValueError(
            f"A {symmetry} file lists one of each mirrored pair, but {listing.place(late)} mirrors "
            f"{listing.place(first[group[late]])}. Remove one, or change line 1 to 'general'."
        )
    skew, values = symmetry == "skew-symmetric", listing.weights()
    conjugate = symmetry == "hermitian" and values.dtype.kind == "c"
    diagonal = listing.rows == listing.cols
    if (skew or conjugate) and (wrong := diagonal & ((values if skew else values.imag) != 0)).any():
        raise ValueError(
            f"The diagonal of a {symmetry} matrix is {'zero' if skew else 'real'}, but "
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
