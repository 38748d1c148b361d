"""What the first rows of a sheet show: titles, a header, and whether it lists edges or is a table."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from .columns import is_index, names_columns, names_ends
from .numbers import is_number
from .request import Request, quoted
from .sheet import SPACES, Row, Sheet


class Layout(NamedTuple):
    is_table: bool
    names: list[str]  # the header's, with a blank one added for a first column that has none
    body: list[list[str]]  # the first rows below it
    start: int  # the line from which the rows are read
    width: int
    line: int = 0  # the header's


def key_of(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in ("", "-", "na", "nan", "n/a")][:2000]
    return 3 * sum(is_number(cell) or cell.lower() in ("true", "false") for cell in filled) >= 2 * len(filled)


def find_layout(sheet: Sheet, request: Request) -> Layout:
    top = 0 if isinstance(request.skip_rows, range) else _count_titles(sheet.rows, request)
    rows = sheet.rows[top:]
    header, body = _with_corner(rows), [row.cells for row in rows[1:]]
    if commented := not top and request.header is not False and _commented_header(sheet, request):
        header, body = commented, [row.cells for row in rows]
    is_table = is_a_table(header.cells, body, request, refuse=not commented)
    if commented or request.header is not None:
        has_header = bool(commented or request.header)
    elif is_table:
        has_header = not all(is_number(row.cells[0]) and len(row.cells) == len(rows[0].cells) for row in rows)
    else:
        has_header = _is_header(header.cells, body, request)
    if not has_header and top and rows[0].line == sheet.rows[top - 1].line + 1:
        rows, top = sheet.rows, 0  # what looked like a title may be a damaged row
    for row in [row for row in sheet.rows[:top] if sum(map(bool, row.cells)) >= rows[0].length][:1]:
        advice = f"Pass skip_rows={rows[0].line - 1} if it is one, or else skip_rows=0."
        request.warn(f"Line {row.line}, {quoted(row.cells)}, was skipped as a title. {advice}")
    rows = rows[has_header and not commented :]
    body, lengths = [row.cells for row in rows], Counter(row.length for row in rows)
    if not has_header:
        width = max(lengths) if is_table else lengths.most_common(1)[0][0]
        return Layout(is_table, [], body, rows[0].line, width)
    width = max(header.length, min(len(header.cells), min(lengths, default=0)))  # some may have no name
    start = rows[0].line if rows else sheet.text.count("\n") + 2
    return Layout(is_table, header.cells[:width], body, start, width, header.line)


def _asked_for(cells: list[str], request: Request) -> bool:
    """Whether this row holds the column names that the caller gave."""
    wanted = [name for name in (request.source, request.target, request.weight) if isinstance(name, str)]
    return bool(wanted) and set(map(key_of, wanted)) <= set(map(key_of, cells))


def _count_titles(rows: list[Row], request: Request) -> int:
    """Titles stand above a row that names the columns, or fill fewer cells than the rows below."""
    for n, row in enumerate(rows[:30]):
        if _asked_for(row.cells, request) or (n < 3 and {"source", "target"} <= set(map(key_of, row.cells))):
            return n
        if names_ends(row.cells) and names_columns(row.cells):
            no_nodes = set(row.cells).isdisjoint(cell for later in rows[n + 1 :] for cell in later.cells)
            partial = all(len(above.cells) != len(row.cells) or "" in above.cells for above in rows[:n])
            if partial or (no_nodes and row.line > rows[n - 1].line + 1):
                return n
    lower = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in reversed(lower)).most_common(1)[0][0]
    used = {i for row in lower for i, cell in enumerate(row.cells) if cell}
    for n, (row, below) in enumerate(zip(rows[:30], [*rows[1:], rows[-1]], strict=False)):
        filled = {i for i, cell in enumerate(row.cells) if cell}
        gaps = [b.line > a.line + 1 for a, b in zip(rows[n : n + 9], rows[n + 1 :], strict=False)]
        set_apart = gaps[:1] == [True] and not all(gaps[1:] or [False])  # unless all are double-spaced
        no_corner = len(filled) == width - 1 > 1 and any(map(is_number, below.cells))
        full = filled | {0} >= used and filled != {0}
        if (full and row.length <= width) or ((full or no_corner) and not set_apart):
            return n
    return 0


def _with_corner(rows: list[Row]) -> Row:
    """R writes no name above the row names, which are distinct."""
    (line, cells), labels = rows[0], [row.cells[0] for row in rows[1:]]
    longer = [row for row in rows if len(row.cells) == len(cells) + 1]
    if not cells[0] or 2 * len(longer) <= len(labels) or not any(row.cells[-1] for row in longer):
        return rows[0]
    sizes = len(cells) < 4 and all(map(is_number, cells))  # of nodes and edges
    row_names = len(set(labels)) == len(labels) and (not names_columns(cells) or "".join(labels).isdigit())
    return Row(line, ["", *cells]) if set(labels) == set(cells) or (row_names and not sizes) else rows[0]


def label_column(names: list[str], body: list[list[str]]) -> int | None:
    """The column of text that holds most of the header's names, as the row labels of a square table do."""
    columns = [[row[i] for row in body if i < len(row)] for i in range(len(names))]
    known = {name for name in names if name and not is_number(name)}
    found = [i for i, cells in enumerate(columns) if 2 * len(known.intersection(cells)) > len(body) > 1]
    numeric = (cells for name, cells in zip(names, columns, strict=True) if name and mostly_numbers(cells))
    return found[0] if len(found) == 1 and len(list(numeric)) > 1 and not names_ends(names) else None


def is_a_table(header: list[str], body: list[list[str]], request: Request, refuse: bool = True) -> bool:
    """A table's header names its rows, or heads numbers that have a label to their left."""
    if request.format or not body or request.given("source", "target", "weight") or request.header is False:
        return request.format == "table"
    if label_column(header, body) is not None:
        return True
    corner, *names = header[: Row(0, header).length] or [""]
    if not names or is_number(corner) or not mostly_numbers([cell for row in body for cell in row[1:]]):
        return False
    labels, keys, numbered = [row[0] for row in body], set(map(key_of, names)), all(map(is_number, names))
    shared = sum(key_of(label) in keys for label in set(labels) if label)
    if 2 * shared > max(len(labels), min(len(names), 100)) and (not numbered or shared == len(labels)):
        return True
    whole = [all("".join(row[i : i + 1]).isdecimal() for row in body) for i in range(3)]
    if (
        not all(labels)
        or not mostly_numbers(["".join(row[1:2]) for row in body])
        or names_ends(header, whole[1])
    ):
        return False
    doubt = f"The row {quoted(header)} could head edges or a table. Pass format='edges' or format='table'."
    if is_index(corner):  # pandas and R number the rows of an edge list too
        if not whole[0] or names_columns(names):
            return not whole[0]
        counted = len(names) in (2, 3) and len(labels) > 3 and int(labels[-1]) - len(labels) in (-1, 0)
        if counted or (all(whole) and not numbered and any(row[1:3] != ["0", "0"] for row in body)):
            request.doubt(doubt, counted and names[0] != "V1")
        return names != ["V1", "V2", "V3"]
    distinct = len(set(labels)) == len(labels) and not any(map(is_number, labels))
    if not distinct or len(names) < 2 + any(map(is_number, names)) or names_columns(header, whole[1]):
        return False
    if len(names) == 2 and whole[1]:
        request.doubt(doubt, refuse)
    return len(names) > 2 or not whole[1]


def _is_header(cells: list[str], body: list[list[str]], request: Request) -> bool:
    """A header has usual names that are no nodes below it, or has a word above numbers."""
    names, seen = [cell for cell in cells if cell], {cell for row in body for cell in row}
    if any(map(is_number, names)) or len(names) < 2:
        return len(cells) > 2 and cells == ["", *map(str, range(len(cells) - 1))]  # pandas' own names
    if {"source", "target"} <= set(map(key_of, names)) or _asked_for(names, request) or cells in body:
        return names_columns(cells) or cells not in body or any(map(is_number, seen))
    if not body and len(names) > 2 and not request.given("source", "target"):
        raise ValueError(
            f"The only row, {quoted(cells)}, looks like a header. For an edge pass header=False."
        )
    if seen.intersection(names[:2]):
        return False
    like_first = re.compile(key_of(names[0]).removesuffix("1") + r"\d+")  # gene1 is a node if gene7 is one
    if names_columns(cells) and not (
        names[0][-1] == "1" and any(map(like_first.fullmatch, map(key_of, seen)))
    ):
        return True
    for column, name in enumerate(cells):
        below = [row[column] for row in body if column < len(row)]
        failed_number = re.search(r"^(n/?a|nan|null|none|-?inf\w*|\W*|#.*)$|^\W*[0-9]|\s[0-9]", name.lower())
        if mostly_numbers(below) and any(map(is_number, below)) and not failed_number:
            return True
    return False


def _commented_header(sheet: Sheet, request: Request) -> Row | None:
    """A comment with a name for each column, unless the first row has them."""
    first, *body = [row.cells for row in sheet.rows]
    if (
        not sheet.comments
        or not first[0]
        or (_is_header(first, body, request) if body else names_columns(first))
    ):
        return None
    if request.format == "table" and is_number(first[0]) and not request.header:
        return None
    for row in reversed(sheet.comments):
        if row.length == sheet.rows[0].length and not any(map(is_number, row.cells)):
            prose = sheet.sep == SPACES or (sheet.sep != "\t" and " " in row.cells[-1])
            usual = names_ends(row.cells) and not (prose and "to" in row.cells[2:])  # as in "from A to B"
            last = row is sheet.comments[-1] and (
                not prose or (request.header and any(map(is_number, first)))
            )
            if usual or last or _asked_for(row.cells, request):
                return row
    return None
