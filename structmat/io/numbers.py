"""Weights as people write them: decimal commas, thousands marks and typographic signs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .._util.arrays import Array
from .request import Request, quoted

_PLAIN = {0xFEE0 + c: c for c in range(0x21, 0x7F)} | str.maketrans("−’\xa0\u2009\u202f", "-'   ")
_GROUPED = {
    mark: re.compile(rf"^[-+]?[1-9]\d?\d?([{other} ']\d{{3}})+(?!\d)") for mark, other in (".,", ",.")
}


def value_of(cell: str, mark: str) -> float:
    """The cell's number if `mark` is the decimal mark, or NaN if it is then no finite number."""
    cell = (cell if cell.isascii() else cell.translate(_PLAIN)).strip()
    cell = _GROUPED[mark].sub(lambda whole: re.sub("[., ']", "", whole[0]), cell)
    try:
        value = math.nan if "_" in cell or (mark == "," and "." in cell) else float(cell.replace(mark, "."))
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.lower(), math.nan)
    return value if math.isfinite(value) else math.nan


def is_number(cell: str) -> bool:
    return not cell.isalpha() and not all(math.isnan(value_of(cell, mark)) for mark in ".,")


def evident_mark(cells: list[str]) -> str | None:
    """The decimal mark, if these cells allow only one."""
    marks = {
        m
        for cell in filter(is_number, cells)
        for m, other in (".,", ",.")
        if math.isnan(value_of(cell, other))
    }
    return marks.pop() if len(marks) == 1 else None


def parse(cells: Any, place: Callable[[int], str], sep: str, request: Request, advice: str) -> Array:
    """The values of a pandas column of text, all under one decimal mark, with NaN for the missing ones."""
    codes, distinct = cells.factorize(use_na_sentinel=False)
    texts = [str(text).strip() for text in distinct.astype(object).where(distinct.notna(), "").tolist()]
    missing = np.array([text in (request.missing or ()) for text in texts], bool)
    readings = {mark: np.array([value_of(text, mark) for text in texts]) for mark in request.decimal or ".,"}
    sound = {
        mark: int(np.append(np.isnan(values) & ~missing, True).argmax()) for mark, values in readings.items()
    }
    mark = max(sound, key=sound.__getitem__)
    if (bad := sound[mark]) < len(texts):
        where = f"The weight at {place(int((codes == bad).argmax()))} is {quoted(texts[bad])}"
        if is_number(texts[bad]):
            raise ValueError(f"{where}, but the file's decimal mark is {mark!r}. Write all numbers one way.")
        raise ValueError(
            f"{where}, which is no finite number. Correct it, or pass missing=[{quoted(texts[bad])}] to leave "
            f"such entries out{advice}."
        )
    if list(sound.values()) == [len(texts)] * 2:
        for i in np.flatnonzero((readings["."] != readings[","]) & ~missing):
            if "," in texts[i] or sep == ";":  # where semicolons are used, 1.250 may well be over a thousand
                raise ValueError(
                    f"The weight {quoted(texts[i])} at {place(int((codes == i).argmax()))} could be "
                    f"{readings['.'][i]:g} or {readings[','][i]:g}. Pass decimal='.' or decimal=','."
                )
    return np.where(missing, np.nan, readings[mark])[codes]
