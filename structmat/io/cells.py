"""What a cell means: a node's label, or a number as people write it."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels
from ..pattern.packing import from_json, to_json
from .request import Request, quoted

_is_integer = re.compile("0|-?[1-9][0-9]{0,17}").fullmatch
_is_digits = re.compile("[-+]?[0-9]{1,100}").fullmatch
_is_float = re.compile(r"-?[0-9]+\.0+|-?[0-9](?:\.[0-9]+)?[eE]\+[0-9]{2}").fullmatch
_is_missing = re.compile(r"(?i)#?n/?a|<na>|nan|null|none|#[a-z/0]+[!?]|\\N|[-.?]").fullmatch
is_total = re.compile(r"(?i)(?:grand |row |column )?(?:totals?|sum|all|summe|gesamt)\W*").fullmatch
# An apostrophe goes before a cell that could pass for a formula, a comment or a label in JSON.
_needs_guard = re.compile("'*(?:'~|[-=+@#%`＝＋－＠])").match
_JSON = "'~"
_PLAIN = {0xFEE0 + c: c for c in range(0x21, 0x7F)} | str.maketrans("−’\xa0\u2009\u202f", "-'   ")
_GROUPED = {
    mark: re.compile(rf"^[-+]?[1-9]\d?\d?([{other} ']\d{{3}})+(?!\d)") for mark, other in (".,", ",.")
}


def to_cells(labels: Sequence[Hashable], in_table: bool) -> list[str]:
    """Cells that no spreadsheet runs, and from which `from_cells` gives these labels back."""
    if all(type(label) is not bool and isinstance(label, int | np.integer) for label in labels):
        cells = list(map(str, labels))
        if all(map(_is_integer, cells)):
            return cells
    if all(isinstance(label, str) and _is_integer(label) for label in labels):
        return [f"'{label}" for label in labels]  # as a spreadsheet marks digits that are text
    cells = [_to_cell(label, in_table) for label in labels]
    return [_JSON + to_json(label) for label in labels] if _are_marked_digits(cells) else cells


def _are_marked_digits(cells: Sequence[str]) -> bool:
    return all(cell.startswith("'") and _is_integer(cell[1:]) for cell in cells)


def _to_cell(label: Hashable, in_table: bool) -> str:
    plain = isinstance(label, str) and label.isprintable() and label == tidy(label) and label != ""
    # A spreadsheet that splits at another separator must not find a formula behind it either.
    if not plain or re.search(r"[,;|][ \"]*[-=+@]", str(label)) or (in_table and is_total(str(label))):
        return _JSON + re.sub(r'"(?:[^"\\]|\\.)*"', _without_signs, to_json(label))
    text = str(label)
    return "'" + text if _needs_guard(text) else text


def _without_signs(string: re.Match[str]) -> str:
    return re.sub("[-=+@]", lambda sign: f"\\u{ord(sign[0]):04x}", string[0])


def tidy(cell: str) -> str:
    """Without padding, with `\\n` for a line end, and with each accented letter spelt one way."""
    cell = cell.replace("\r", "\n")
    return cell.strip() if cell.isascii() else normalize("NFC", cell.replace("\ufeff", "").strip())


def from_cells(cells: Sequence[str]) -> list[Hashable]:
    """Text, unless every cell is an integer in its one plain spelling. The cells are tidy."""
    if all(map(_is_integer, cells)):
        return list(map(int, cells))
    if _are_marked_digits(cells):
        return [cell[1:] for cell in cells]
    if "'" not in "".join(cells):
        return list(cells)
    labels = [_unguarded(cell) if cell.startswith("'") else cell for cell in cells]
    return labels if len(set(labels)) == len(labels) else list(cells)


def _unguarded(cell: str) -> Hashable:
    if cell.startswith(_JSON):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            hash(label := from_json(cell.removeprefix(_JSON)))
            return label
    return cell[1:] if _needs_guard(cell[1:]) else cell


def node_order(cells: Any) -> Array:
    """For distinct labels in order of first appearance: the order of the nodes, on which written files rely."""
    if all(_is_whole(str(cell)) for cell in cells) and len({not _is_float(str(cell)) for cell in cells}) == 1:
        return np.argsort([_whole(str(cell)) for cell in cells], kind="stable")
    return np.arange(len(cells))


def _is_whole(cell: str) -> bool:
    """An integer, also as pandas and `numpy.savetxt` write it from an array of floats."""
    return bool(_is_digits(cell) or (_is_float(cell) and float(cell).is_integer()))


def _whole(cell: str) -> int:
    return int(Decimal(cell) if _is_float(cell) else cell)


def positions(found: Sequence[Hashable], wanted: Labels) -> Array:
    """Where the caller lists each label, or -1. The cells `7` and `7e+00` match both 7 and "7"."""
    places: dict[Hashable, int] = {tidy(str(label)): i for i, label in enumerate(wanted)}
    places |= {label: i for i, label in enumerate(wanted)}
    numbers = np.array([places.get(label, -1) for label in found], dtype=np.int64)
    for i in np.flatnonzero(numbers < 0).tolist():
        text = str(found[i])
        numbers[i] = places.get(str(_whole(text)) if _is_float(text) and _is_whole(text) else text, -1)
    return numbers


def missing_ids(labels: Sequence[Hashable], request: Request, exact: bool = False) -> list[int]:
    """The labels among integers that `missing=` leaves out. Unless `exact`, NA and 2.0 beside 2 are refused."""
    texts = list(map(str, labels))
    joined, missing = "\0".join(["", *texts, ""]), request.missing or ()
    integers = set(filter(_is_whole, re.findall("\0([-+0-9][^\0]*)", joined)))
    for text in sorted(t for t in filter(_is_float, integers) if str(_whole(t)) in integers and not exact):
        raise ValueError(f"{text!r} and '{_whole(text)}' could be one node or two. List the nodes in nodes=.")
    if 2 * len(integers) < len(texts):
        plain = normalize("NFKC", joined).casefold().replace(".\0", "\0")
        if plain != joined and len(set(folded := plain[1:-1].split("\0"))) < len(texts):
            last = dict(zip(folded, texts, strict=False))
            a, b = next((a, last[key]) for key, a in zip(folded, texts, strict=False) if last[key] != a)
            request.warn(f"{a!r} and {b!r} are read as two nodes. If they are one, spell them alike.")
        return []
    words = [text for text in texts if text not in integers and text not in missing]
    for word in filter(_is_missing, [] if exact else words):
        raise ValueError(
            f"The label {word!r} among integers could be a node or a missing value. Pass missing=[{word!r}] to "
            "leave its edges out, or list the nodes in nodes=."
        )
    if 0 < 4 * len(words) <= len(texts):
        request.warn(f"All labels are read as text, since {words[0]!r} is no integer.")
    return [i for i, text in enumerate(texts) if text in missing and text not in integers]


def key_of(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in ("", "-", "na", "nan", "n/a")][:2000]
    return 3 * sum(is_number(cell) or cell.lower() in ("true", "false") for cell in filled) >= 2 * len(filled)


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
    return not cell[:1].isalpha() and not all(math.isnan(value_of(cell, mark)) for mark in ".,")


def is_written_float(cell: str) -> bool:
    """Whether this is a float in the one spelling that `write` gives it."""
    return is_number(cell) and repr(value_of(cell, ".")) == cell


def evident_mark(cells: list[str]) -> str | None:
    """The decimal mark, if these cells allow only one."""
    marks = [mark for mark in ".," if not any(is_number(c) and math.isnan(value_of(c, mark)) for c in cells)]
    return marks.pop() if len(marks) == 1 else None


def parse_numbers(cells: Any, place: Callable[[int], str], sep: str | None, request: Request) -> Array:
    """The values of a pandas column, all under one decimal mark, with NaN for the missing ones."""
    if cells.dtype.kind in "biuf" and not request.missing:
        values = cells.to_numpy(np.float64, copy=True, na_value=np.nan)
        if np.isfinite(values).all():
            return values
    codes, distinct = cells.factorize(use_na_sentinel=False)
    texts = [str(text).strip() for text in distinct.astype(object).where(distinct.notna(), "").tolist()]
    missing = np.array([text in (request.missing or ()) for text in texts], bool)
    readings = {mark: np.array([value_of(text, mark) for text in texts]) for mark in request.decimal or ".,"}
    sound = {mark: np.append(np.isnan(read) & ~missing, True).argmax() for mark, read in readings.items()}
    mark = max(sound, key=sound.__getitem__)
    if (bad := sound[mark]) < len(texts):
        where = f"The weight at {place(int((codes == bad).argmax()))} is {quoted(texts[bad])}"
        if is_number(texts[bad]):
            raise ValueError(f"{where}, but the file's decimal mark is {mark!r}. Write all numbers one way.")
        raise ValueError(
            f"{where}, which is no finite number. Correct it, or pass missing=[{quoted(texts[bad])}] to leave "
            "such entries out, or weight=False for edges without weights."
        )
    if list(sound.values()) == [len(texts)] * 2:
        for i in np.flatnonzero((readings["."] != readings[","]) & ~missing):
            if "," in texts[i] or sep == ";":  # where semicolons are used, 1.250 may well be over a thousand
                raise ValueError(
                    f"The weight {quoted(texts[i])} at {place(int((codes == i).argmax()))} could be "
                    f"{readings['.'][i]:g} or {readings[','][i]:g}. Pass decimal='.' or decimal=','."
                )
    return np.where(missing, np.nan, readings[mark])[codes]
