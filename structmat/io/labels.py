"""Node names as the cells of a file: their spelling, their order, and their places in a given list."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from unicodedata import normalize

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels
from ..pattern.packing import from_json, to_json
from .request import Request

_is_integer = re.compile("0|-?[1-9][0-9]{0,17}").fullmatch
_is_digits = re.compile("[-+]?[0-9]{1,100}").fullmatch
_is_float = re.compile(r"-?[0-9]+\.0+|-?[0-9](?:\.[0-9]+)?[eE]\+[0-9]{2}").fullmatch
# An apostrophe goes before a cell that could pass for a formula, a comment or a label in JSON.
_needs_guard = re.compile("'*(?:'~|[-=+@#%`＝＋－＠])").match
_JSON = "'~"


def to_cells(labels: Sequence[Hashable]) -> list[str]:
    """Cells that no spreadsheet runs, and from which `from_cells` gives these labels back."""
    if all(type(label) is not bool and isinstance(label, int | np.integer) for label in labels):
        cells = list(map(str, labels))
        if all(map(_is_integer, cells)):
            return cells
    if all(isinstance(label, str) and _is_integer(label) for label in labels):
        return [f"'{label}" for label in labels]  # as a spreadsheet marks digits that are text
    cells = list(map(_to_cell, labels))
    return [_JSON + to_json(label) for label in labels] if _are_marked_digits(cells) else cells


def _are_marked_digits(cells: Sequence[str]) -> bool:
    return all(cell.startswith("'") and _is_integer(cell[1:]) for cell in cells)


def _to_cell(label: Hashable) -> str:
    plain = isinstance(label, str) and label.isprintable() and label == tidy(label) and label != ""
    # A spreadsheet that splits at another separator must not find a formula behind it either.
    if not plain or re.search(r"[,;|][ \"]*[-=+@]", str(label)):
        return _JSON + re.sub(r'"(?:[^"\\]|\\.)*"', _without_signs, to_json(label))
    text = str(label)
    return "'" + text if _needs_guard(text) else text


def _without_signs(string: re.Match[str]) -> str:
    return re.sub("[-=+@]", lambda sign: f"\\u{ord(sign[0]):04x}", string[0])


def tidy(cell: str) -> str:
    """Without padding, and with each accented letter spelt one way."""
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


def node_order(cells: Sequence[str]) -> Array:
    """For distinct cells in order of first appearance: the order of the nodes."""
    for is_whole, value in ((_is_digits, int), (_is_whole_float, float)):
        if cells and all(map(is_whole, cells)):
            return np.argsort(list(map(value, cells)), kind="stable")
    return np.arange(len(cells))


def _is_whole_float(cell: str) -> bool:
    """An integer as pandas and `numpy.savetxt` write it from an array of floats."""
    return _is_float(cell) is not None and float(cell).is_integer()


def positions(
    found: Sequence[Hashable], argument: str, wanted: Labels, place: Callable[[int], str], request: Request
) -> Array:
    """Where the caller lists each label, or -1 to drop it. The cells `7` and `7e+00` match both 7 and "7"."""
    places: dict[Hashable, int] = {tidy(str(label)): i for i, label in enumerate(wanted)}
    places |= {label: i for i, label in enumerate(wanted)}
    numbers = np.array([places.get(label, -1) for label in found], dtype=np.int64)
    for i in np.flatnonzero(numbers < 0).tolist():
        text = str(found[i])
        numbers[i] = places.get(str(int(Decimal(text))) if _is_whole_float(text) else text, -1)
        if numbers[i] < 0 and request.unknown != "drop":
            raise ValueError(
                f"The node {found[i]!r} at {place(i)} is not in {argument}, which starts with {wanted[:3]}. Add "
                "it, or pass unknown='drop' to skip such nodes."
            )
    return numbers


def note_odd_labels(labels: Sequence[Hashable], request: Request) -> None:
    """Warn of labels that look like slips: a stray word among integers, or two spellings of one name."""
    texts = [label for label in labels if isinstance(label, str)]
    numbered = 2 * sum(map(str.isdigit, texts)) > len(texts)
    words = [text for text in texts if not _is_digits(text)] if numbered else []
    if words and 4 * len(words) <= len(texts):
        request.warn(
            f"Most labels are integers, but {words[0]!r} is not, so all are read as text, in order of first "
            "appearance. Correct it, list the nodes in nodes=, or leave its line out with skip_rows=."
        )
        return
    joined = "\0".join([*texts, ""])
    plain = re.sub(r"\.0*\0", "\0", normalize("NFKC", joined).casefold())
    if plain != joined and len(set(folded := plain.split("\0")[:-1])) < len(texts):
        seen: dict[str, str] = {}
        pair = next((seen[k], t) for k, t in zip(folded, texts, strict=False) if seen.setdefault(k, t) != t)
        request.warn(f"{pair[0]!r} and {pair[1]!r} are read as two nodes. If they are one, spell them alike.")
