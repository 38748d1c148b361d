"""What the first rows of a sheet show: titles, a header, and whether it lists edges or is a table."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from ._numbers import is_number
from ._request import Request
from ._sheet import Row, Sheet
from ._text import quoted

_NODE = "(?:node|vertex|gene|protein|neuron|cell|station|name|label|idx|index|n?id|root|pt|symbol)"
_ENDS = {
    "source": "source|src|from|origin|orig|start|sender|pre|presynaptic|parent|regulator|tf|citing|u|col|column",
    "target": "target|tgt|trg|dst|dest|destination|to|end|receiver|recipient|post|postsynaptic|child|cited|v|row",
}
_ROLES = {role: re.compile(f"{_NODE}?(?:{words}){_NODE}*") for role, words in _ENDS.items()}
_ROLES["weight"] = re.compile(
    "(?:edge|combined|syn)?(?:weight|wt|w|value|val|score|count|strength|distance|dist|cost|rating|flow|"
    "capacity|frequency|freq|synapse|amount|gewicht|poids|peso)s?"
)
_NUMBERED = re.compile(f"((?:{_NODE}|user|item|var|v|interactor|person|author|city)+)[12ab]")
_WORD = re.compile("|".join([_NODE, "user|item|term|pathway", *_ENDS.values()]))


class Layout(NamedTuple):
    is_table: bool
    header: Row | None  # with a blank name added for a first column that has none
    body: list[Row]  # the first rows below it
    start: int  # the line from which the rows are read
    width: int


def key_of(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def columns_named(role: str, names: list[str]) -> list[int]:
    """The columns whose name means source, target or weight, with the plainest name alone if it is there."""
    keys = [key_of(re.sub(r"[(\[].*", "", name)) for name in names]
    exact = [i for i, key in enumerate(keys) if key == role]
    return exact or [i for i, key in enumerate(keys) if _ROLES[role].fullmatch(key)]


def numbered_pair(names: list[str]) -> list[int]:
    """The two columns with names such as gene1 and gene2, if there are just two."""
    found = [i for i, name in enumerate(names) if _NUMBERED.fullmatch(key_of(name))]
    return sorted(found, key=lambda i: key_of(names[i])) if len(found) == 2 else []


def _names_ends(cells: list[str]) -> bool:
    return bool(columns_named("source", cells) and columns_named("target", cells))


def _length(cells: list[str]) -> int:
    """Without the blank cells at the end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def find_layout(sheet: Sheet, request: Request) -> Layout:
    rows = sheet.sample()
    if not rows:
        raise ValueError("The file has only empty cells. Export or download it again.")
    top = 0 if isinstance(request.skip_rows, int) else _top(rows, request)
    if request.format != "edges" and _rearrange_table(sheet, rows[top], rows[top + 1 :], request):
        rows, top = sheet.sample(rows[top].line), 0
    first, body = rows[top], rows[top + 1 :]
    is_table = request.format == "table" or (request.format is None and _is_table(first, body, request))
    if is_table and request.header is None:
        has_header = not _is_bare_matrix(rows[top:])
    else:
        has_header = _is_header(first, body) if request.header is None else request.header
    if top and not has_header and first.line == rows[top - 1].line + 1:
        first, body, top = rows[0], rows[1:], 0  # what looked like a title may be a damaged row
    if has_header:
        header: Row | None = _with_corner(first, body, is_table)
        start = body[0].line if body else sheet.text.count("\n") + 2
    else:
        body, start = [first, *body], first.line
        header = None if is_table or request.header is False else _commented_header(sheet, body)
    lengths = Counter(_length(row.cells) for row in body)
    width = _length(header.cells) if header else max(lengths) if is_table else lengths.most_common(1)[0][0]
    if header and not is_table and len(lengths) == 1:  # further columns without a name
        width = max(width, min(max(lengths), len(header.cells)))
    return Layout(is_table, header, body, start, width)


def _rearrange_table(sheet: Sheet, first: Row, body: list[Row], request: Request) -> bool:
    """In a table whose columns name its rows, put the row labels first and leave out columns of remarks."""
    width = max(_length(row.cells) for row in [first, *body[:1]])
    if request.given("source", "target", "weight") or request.header is False or _names_ends(first.cells):
        return False
    if len(body) < 2 or any(len(row.cells) < width for row in [first, *body]):
        return False
    names = set(first.cells)
    columns = [[row.cells[i] for row in body] for i in range(width)]
    texts = [
        i for i, cells in enumerate(columns) if not any(map(is_number, cells)) and not _mostly_numbers(cells)
    ]
    labels = [i for i in texts if 2 * len(names.intersection(columns[i]) - {""}) > len(body)]
    if len(labels) != 1 or texts == [0] or width - len(texts) < 2:
        return False
    remarks = [i for i in texts if i != labels[0] and first.cells[i] not in columns[labels[0]]]
    if remarks:
        request.warnings.append(f"The column {quoted(first.cells[remarks[0]])} holds text, and was left out.")
    sheet.columns, sheet.width = labels + [i for i in range(width) if i not in labels + remarks], width
    return True


def _top(rows: list[Row], request: Request) -> int:
    """The number of title rows."""
    below = rows[len(rows) // 2 :]
    cells = Counter(len(row.cells) for row in reversed(below)).most_common(1)[0][0]
    used = {i for row in below for i, cell in enumerate(row.cells) if cell}
    right_labels = {row.cells[-1] for row in below if row.cells[-1] and not is_number(row.cells[-1])}
    wanted = [request.source, request.target, request.weight]
    names = {name.strip().casefold() for name in wanted if isinstance(name, str)}
    for number, row in enumerate(rows[:30]):
        if (names and names <= {cell.casefold() for cell in row.cells}) or _names_ends(row.cells):
            set_apart = number and row.line > rows[number - 1].line + 1
            plain = {"source", "target"} <= set(map(key_of, row.cells)) and number < 3
            if (
                set_apart
                or plain
                or all(len(r.cells) != len(row.cells) or "" in r.cells for r in rows[:number])
            ):
                return number
    for number, row in enumerate(rows[:30]):
        filled = {i for i, cell in enumerate(row.cells) if cell}
        later = rows[number + 1 : 10]
        gaps = [b.line > a.line + 1 for a, b in zip(rows[number:], later, strict=False)]
        set_apart = any(gaps) and not all(gaps[1:] or [False])  # unless the whole file is double-spaced
        if len(row.cells) == len(filled) == cells - 1 > 1:  # R writes no corner cell
            if not (set_apart and gaps[0]) and not (later and _could_head(later[0], cells)):
                return number
        elif len(row.cells) >= cells and filled | {0} >= used and filled != {0}:
            if _length(row.cells) <= cells or not (set_apart and gaps[0]):
                return number
        else:
            has_numbers = any(map(is_number, row.cells[1:])) and not set_apart
            if has_numbers or (not row.cells[-1] and right_labels.intersection(row.cells)):
                return number
    return 0


def _could_head(row: Row, width: int) -> bool:
    return len(row.cells) == width and all(row.cells[1:]) and not any(map(is_number, row.cells)) and width > 3


def _is_bare_matrix(rows: list[Row]) -> bool:
    return all(len(row.cells) == len(rows[0].cells) and is_number(row.cells[0]) for row in rows)


def _mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in ("", "-", "na", "nan", "n/a")][:2000]
    return 3 * sum(is_number(cell) or cell.lower() in ("true", "false") for cell in filled) >= 2 * len(filled)


def _is_table(first: Row, body: list[Row], request: Request) -> bool:
    if not body or request.given("source", "target", "weight") or request.header is False:
        return False
    cells = _with_corner(first, body, True).cells
    corner, names = cells[0], cells[1 : _length(cells)]
    labels = [row.cells[0] for row in body]
    keys = set(map(key_of, names))
    shared = sum(key_of(label) in keys for label in set(labels) if label)
    if not names or not _mostly_numbers([cell for row in body for cell in row.cells[1:]]):
        return False
    same_nodes = 2 * shared > max(len(labels), min(len(names), 100))
    if cells is not first.cells and shared < len(labels) and len(names) < 4 and all(map(is_number, names)):
        return False  # a line with the numbers of nodes and edges
    if not same_nodes and not (all(labels) and _mostly_numbers(["".join(row.cells[1:2]) for row in body])):
        return False
    if not corner:
        counted = labels in ([str(i + start) for i in range(len(labels))] for start in (0, 1))
        if shared == len(labels) or not counted:
            return same_nodes or not _names_ends(names)
        # pandas and R number the rows of an edge list too.
        if _names_ends(names) or numbered_pair(names) or columns_named("weight", names):
            return False
        if len(names) in (2, 3) and len(labels) > 3:
            raise _either(first)
        return True
    if _names_ends(cells) and not same_nodes:
        return False
    if same_nodes and not is_number(corner):
        return not all(map(is_number, names)) or shared == len(labels)
    if len(names) < 2 or any(map(is_number, labels)) or len(set(labels)) < len(labels):
        return False
    if any(map(is_number, names)) and len(names) == 2:
        return False
    if any(columns_named(role, cells) for role in _ROLES):
        return False
    if len(names) > 2 or not all(re.fullmatch("[0-9]+", "".join(row.cells[1:2])) for row in body):
        return True
    raise _either(first)


def _either(first: Row) -> ValueError:
    return ValueError(
        f"Line {first.line}, {quoted(first.cells)}, could head a list of edges or a table with a column for "
        "each node. Pass format='edges' or format='table'."
    )


def _with_corner(first: Row, body: list[Row], is_table: bool) -> Row:
    """R writes no name above the row names."""
    short = body and 2 * sum(len(row.cells) == len(first.cells) + 1 for row in body) > len(body)
    numbered = all(row.cells[0] == str(number) for number, row in enumerate(body, 1))
    if short and first.cells[0] and (is_table or numbered):
        has_last = any(_length(row.cells) > _length(first.cells) for row in body)
        if has_last:
            return Row(first.line, ["", *first.cells])
    return first


def _is_header(first: Row, body: list[Row]) -> bool:
    cells = _with_corner(first, body, False).cells
    names = [cell for cell in cells if cell]
    if {key_of(name) for name in names} >= {"source", "target"} and not any(map(is_number, names)):
        return True
    seen = {cell for row in body for cell in row.cells}
    if (
        any(map(is_number, names))
        or len(names) < 2
        or (seen.intersection(names[:2]) and names not in [r.cells for r in body])
    ):
        return False
    if (
        _names_ends(cells)
        or columns_named("weight", cells)
        or all(_WORD.fullmatch(key_of(n)) for n in names[:2])
    ):
        return True
    stems_below = (key_of(cell).rstrip("0123456789") + "1" for cell in seen)
    if numbered_pair(names) and not any(map(_NUMBERED.fullmatch, stems_below)):
        return True
    for column, name in enumerate(cells):
        below = [row.cells[column] for row in body if column < len(row.cells) and row.cells[column]]
        failed_number = re.search(r"^(n/?a|nan|null|none|-?inf\w*|\W+|#.*)$|^\W*[0-9]|\s[0-9]", name.lower())
        if name and below and _mostly_numbers(below) and any(map(is_number, below)) and not failed_number:
            return True
    return False


def _commented_header(sheet: Sheet, body: list[Row]) -> Row | None:
    width = _length(body[0].cells)
    named = [row for row in sheet.comments if _length(row.cells) == width and _names_ends(row.cells)]
    # In prose such as "from A to B" some words are no column's name.
    plausible = [row for row in named if not {"from", "to"} <= set(row.cells) or "to" in row.cells[:2]]
    return plausible[-1] if plausible else None
