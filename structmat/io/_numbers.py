"""Weights as people write them: decimal commas, thousands marks and typographic signs."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from .._util.arrays import Array
from ._request import Request
from ._text import quoted

_FLAGS = {"true": 1.0, "false": 0.0}


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+|[0-9]+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def value_of(cell: str, decimal: str) -> float | None:
    """The cell's number if `decimal` is the decimal mark, or `None` if it is then no finite number."""
    if not cell.isascii():  # full-width digits and odd spaces, but no superscripts
        cell = re.sub("[\uff01-\uff5e\\s]", lambda odd: unicodedata.normalize("NFKC", odd[0]), cell)
        cell = cell.replace("\u2212", "-")
    cell = cell.strip()
    if not _SPELLINGS[decimal].fullmatch(cell):
        return _FLAGS.get(cell.lower())
    value = float(re.sub(rf"[^-+0-9eE{decimal}]", "", cell).replace(",", "."))
    return value if abs(value) < np.inf else None


def is_number(cell: str) -> bool:
    return cell.lower() not in _FLAGS and any(value_of(cell, mark) is not None for mark in ".,")


def parse(
    cells: Sequence[str], place: Callable[[int], str], sep: str, request: Request, advice: str
) -> Array:
    """The cells' values, all under one decimal mark, with NaN for those that the caller calls missing."""
    # Semicolons come from countries where 1.250 may well be a thousand and more.
    assumed = request.decimal or (None if sep == ";" else ".")
    if assumed == "." and not request.missing:
        with contextlib.suppress(ValueError):
            values = np.fromiter(map(float, cells), np.float64, len(cells))
            if np.isfinite(values).all() and "_" not in "".join(cells):
                return values
    missing = set(request.missing or ())
    distinct = [cell for cell in dict.fromkeys(cells) if cell.strip() not in missing]
    readings = {mark: _reading(distinct, mark) for mark in request.decimal or ".,"}
    whole = [reading for reading in readings.values() if len(reading) == len(distinct)]
    if not whole:
        mark = max(readings, key=lambda mark: len(readings[mark]))
        cell = distinct[len(readings[mark])]
        where = f"The weight at {place(cells.index(cell))} is {quoted(cell.strip())}"
        if is_number(cell.strip()):
            raise ValueError(
                f"{where}, but the file's decimal mark is {mark!r}. Write all numbers one way, or pass decimal=."
            )
        raise ValueError(
            f"{where}, which is no finite number. Correct it, or pass missing=[{quoted(cell.strip())}] to leave "
            f"such entries out{advice}."
        )
    if len(whole) == 2:
        for cell in distinct:
            if whole[0][cell] != whole[1][cell] and ("," in cell or assumed is None):
                raise ValueError(
                    f"The weight {quoted(cell.strip())} at {place(cells.index(cell))} could be {whole[0][cell]:g} "
                    f"or {whole[1][cell]:g}. Pass decimal='.' or decimal=','."
                )
    return np.fromiter((whole[0].get(cell, np.nan) for cell in cells), np.float64, len(cells))


def _reading(cells: list[str], decimal: str) -> dict[str, float]:
    """The values of the cells, up to the first that has none."""
    values = {}
    for cell in cells:
        if (value := value_of(cell, decimal)) is None:
            break
        values[cell] = value
    return values
