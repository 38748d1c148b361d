"""Node names in files: as JSON, and as the cells of a CSV file."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.checks import Labels
from ._request import Request

_is_integer = re.compile("0|-?[1-9][0-9]{0,17}").fullmatch
_is_digits = re.compile("[-+]?[0-9]{1,100}").fullmatch
_is_float = re.compile(r"-?[0-9]+\.0+|-?[0-9](?:\.[0-9]+)?[eE]\+[0-9]{2}").fullmatch
# An apostrophe goes before a cell that could pass for a formula, a comment or a label in JSON.
_needs_guard = re.compile("'*(?:'~|[-=+@#%`＝＋－＠])").match
_JSON = "'~"


def to_json(labels: Any) -> str:
    """Tuples become arrays; a list is never a label, so nothing is lost."""
    return json.dumps(labels, default=_plain, separators=(",", ":"))


def _plain(label: Any) -> Any:
    if isinstance(label, np.integer | np.floating | np.bool_):
        return label.item()
    raise TypeError(
        f"A file can hold labels that are strings, numbers or tuples of them, but one is {label!r}. Rename the "
        "nodes with pattern.with_labels."
    )


def from_json(text: str | bytes) -> Any:
    return _with_tuples(json.loads(text))


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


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
    return (
        cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell.replace("\ufeff", "").strip())
    )


def from_cells(cells: Sequence[str]) -> list[Hashable]:
    """Text, unless every cell is an integer in its one plain spelling. The cells are tidy."""
    if all(map(_is_integer, cells)):
        return list(map(int, cells))
    if _are_marked_digits(cells):
        return [cell[1:] for cell in cells]
    labels = [_unguarded(cell) if cell.startswith("'") else cell for cell in cells]
    return labels if len(set(labels)) == len(labels) else list(cells)


def _unguarded(cell: str) -> Hashable:
    if cell.startswith(_JSON):
        try:
            label = from_json(cell.removeprefix(_JSON))
            hash(label)
            return label
        except (ValueError, TypeError, RecursionError):
            pass
    return cell[1:] if _needs_guard(cell[1:]) else cell


def node_order(cells: Sequence[str]) -> list[int]:
    """For distinct cells in order of first appearance: the order of the nodes."""
    order = range(len(cells))
    if all(map(_is_digits, cells)):
        return sorted(order, key=list(map(int, cells)).__getitem__)
    if all(map(_is_whole_float, cells)):
        return sorted(order, key=lambda i: float(cells[i]))
    return list(order)


def _is_whole_float(cell: str) -> bool:
    """An integer as pandas and `numpy.savetxt` write it from an array of floats."""
    return _is_float(cell) is not None and float(cell).is_integer()


def positions(found: Sequence[Hashable], wanted: Labels) -> Array:
    """Where the caller lists each of a file's labels, or -1. The cell `7` matches both 7 and "7"."""
    spelt = {tidy(str(label)): place for place, label in enumerate(wanted)}
    exact = {label: place for place, label in enumerate(wanted)}
    return np.array([exact.get(label, spelt.get(str(label), -1)) for label in found], dtype=np.int64)


def unknown_node(label: Hashable, place: str, argument: str) -> ValueError:
    return ValueError(
        f"The node {label!r} at {place} is not in {argument}. Add it, or pass unknown='drop' to skip such nodes."
    )


def note_odd_labels(labels: Sequence[Hashable], request: Request) -> None:
    """Warn of labels that look like slips: a stray word among integers, or two spellings of one name."""
    texts = [label for label in labels if isinstance(label, str)]
    words = [text for text in texts if not _is_digits(text)]
    if words and 4 * len(words) <= len(texts):
        request.warnings.append(
            f"Most labels are integers, but {words[0]!r} is not, so all are read as text, in order of first "
            "appearance. If it is no node, correct it or leave its line out with skip_rows=."
        )
        return
    seen: dict[str, str] = {}
    for text in texts:
        key = (
            f"{float(text):.0f}" if _is_whole_float(text) else unicodedata.normalize("NFKC", text).casefold()
        )
        if (other := seen.setdefault(key.removesuffix("."), text)) != text:
            request.warnings.append(
                f"{other!r} and {text!r} are read as two nodes. If they are one, spell them alike."
            )
            return
