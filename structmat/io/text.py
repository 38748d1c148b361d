"""What the first rows of a text show: titles, a header, and the marks of KONECT and networkx."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import pairwise
from statistics import mode
from typing import Any

import numpy as np

from ..operator import Operator
from . import table
from .cells import evident_mark, is_number, is_written_float, key_of, mostly_numbers
from .columns import counts, find_columns, find_weight, is_weight, names_columns, names_ends
from .disk import decode
from .edges import are_sizes, from_edges
from .request import Request, quoted
from .sheet import SPACES, Row, Sheet, open_sheet

_FAILED_NUMBER = re.compile(r"^(n/?a|nan|null|none|-?inf\w*|\W+|#.*)$|^\W*[0-9]|\s[0-9]").search


def read(data: bytes, request: Request) -> Operator:
    return from_text(decode(data, request), request)


def from_text(text: str, request: Request) -> Operator:
    """The first line of KONECT's files says what their columns mean."""
    konect = re.match(r"%[ \t]*(bip|sym|asym)\b( +(?:positive|multi))?", text)
    if konect and konect[1] == "bip" and not request.given("bipartite", "nodes") and not request.symmetric:
        request.bipartite = True
    if konect and konect[1] == "sym" and not request.given("symmetric") and not request.bipartite:
        request.symmetric, request.undirected = True, bool(konect[2])
    sheet, is_table = _below_the_header(open_sheet(_without_attributes(text, request), request), request)
    if is_table:
        return table.read(sheet, request)
    names = sheet.header.cells or ["source", "target", "weight", "timestamp"][: sheet.width if konect else 0]
    columns = find_columns(names if len(names) == sheet.width else [], sheet.body, sheet.width, request)
    ends = [columns["source"], columns["target"]]
    frame = _cells(sheet, ends, columns.get("weight"), request)
    if names and frame[ends[0]].dtype.kind == "O" and (frame[ends[0]] == names[ends[0]]).any():
        frame = frame[(frame != names).any(axis=1)]  # files that were joined repeat their header
    if not names and request.header is None:
        _doubt_the_first_row(frame, sheet)
    request.written = _is_spelt_as_written(sheet)
    return from_edges(frame, columns, "line {}".format, request, sheet.sep)


def _is_spelt_as_written(sheet: Sheet) -> bool:
    """With the header and the floats of `write`, unless one end is always a float, as in pandas after a gap."""
    ours = sheet.text.startswith(("source,target,weight\n", "source\ttarget\tweight\n"))
    floats = {tuple("." in cell for cell in row[:2]) for row in sheet.body}
    spelt = ours and all(is_written_float(row[-1]) for row in sheet.body)
    return spelt and floats not in ({(False, True)}, {(True, False)})


def _without_attributes(text: str, request: Request) -> str:
    """networkx ends each line with a dictionary. Its weight is kept, and is 1 where only others have one."""
    first = re.match(r"(?m)(?>\s*+[#%].*)*+\s*+([^{\n]*)([ \t,;])\{(?:'.*)?\}[ \t]*$", text)
    if not first:
        return text
    if first[2] == " " and len(first[1].split()) > 2:
        raise ValueError(
            f"The labels in {quoted(first[1])} hold spaces, which also separate them. Write the graph again with "
            "delimiter='\\t'."
        )
    text = re.sub(r"(?<=': )\{[^{}\n]*\}", "None", text)  # an inner dictionary's keys are not the edge's
    value, found = r"': (?:np\.\w+\()?('[^']*'|[^,)}]+)", defaultdict(list)
    for name, cell in re.findall(rf"(?:\{{|, )'([^']*){value}", text):
        found[name].append(cell.strip("'"))
    names = list(found)
    key = find_weight(names, dict(enumerate(found.values())), request)
    vars(request).update(sep=request.sep or first[2], header=False, weight=False if key is None else 2)
    if not request.given("source", "target"):
        request.source, request.target = 0, 1
    weight = re.compile("(?!)" if key is None else f"'{re.escape(names[key])}{value}")

    def with_weight(row: re.Match[str]) -> str:
        return row[1] + [*weight.findall(row[2]), "1"][0].replace("'", '"')

    return re.sub(r"(?m)^([^{\n]*)\{(.*)\} *$", with_weight, text)


def _cells(sheet: Sheet, ends: list[int], weight: int | None, request: Request) -> Any:
    """pandas converts the weights if the first rows show how and all are finite. Otherwise they stay text."""
    if weight is None:
        return sheet.cells(ends)
    mark = request.decimal or evident_mark([row[weight] for row in sheet.body if weight < len(row)])
    if not (request.missing or mark == sheet.sep or (not mark and sheet.sep == ";" and "." in sheet.text)):
        frame = sheet.cells(ends, decimal=mark or ".", na_values={weight: [""]})
        if frame[weight].dtype.kind in "biuf" and not np.isinf(frame[weight].to_numpy()).any():
            return frame
    return sheet.cells(ends, dtype={weight: object})


def _doubt_the_first_row(frame: Any, sheet: Sheet) -> None:
    """It could give the sizes, number the columns as pandas does, or hold words that no other row has."""
    (cells, *body), below = [row[: sheet.width] for row in sheet.body], frame.iloc[1:]
    doubt = f"Line {frame.index[0]}, {quoted(cells)}, could be an edge. Pass header=False if it is, or"
    if len(below) > 1 and all(map(str.isdecimal, cells)) and are_sizes(cells, below[0], below[1]):
        raise ValueError(f"{doubt} skip_rows={frame.index[0]} if it has the numbers of nodes and edges.")
    if cells == list(map(str, range(len(cells)))):
        header = any(not any(map(str.isdigit, column)) for column in zip(*body, strict=False))
    else:
        numbered = body and all(is_number(cell) for row in body for cell in row[:2])
        names = cells[:2] if numbered or (body and cells[2:] == ["0"]) else cells
        words = all(cells[:2]) and not any(map(is_number, names)) and (body or len(cells) > 2)
        header = words and not below.isin(frame.iloc[0].tolist()[: len(names)]).any(axis=None)
    if header:
        raise ValueError(f"{doubt} header=True if it is a header.")


def _below_the_header(whole: Sheet, request: Request) -> tuple[Sheet, bool]:
    """The sheet with its header and width, and whether it is a table."""
    top = 0 if isinstance(request.skip_rows, range) else _count_titles(whole.rows, request)
    sheet = whole.below(top)
    commented = _commented_header(sheet, request) if sheet.comments and not top else None
    header, rows = (commented, sheet.rows) if commented else (_with_corner(sheet, request), sheet.rows[1:])
    body = [row.cells for row in rows]
    is_table, has_header = table.is_table(header.cells, body, request), True if commented else request.header
    if has_header is None and is_table:
        has_header = not all(is_number(row[0]) and len(row) == len(header.cells) for row in sheet.body)
    if not (_is_header(header.cells, body, request) if has_header is None else has_header):
        if top and header.line == whole.rows[top - 1].line + 1:
            sheet = whole  # what looked like a title may be a damaged row
        lengths = [row.length for row in sheet.rows]
        return sheet._replace(width=max(lengths) if is_table else mode(lengths)), is_table
    for row in [row for row in whole.rows[:top] if sum(map(bool, row.cells)) >= header.length][:1]:
        request.warn(f"Line {row.line}, {quoted(row.cells)}, was skipped as a title.")
    shortest = min((row.length for row in rows), default=0)
    width = max(header.length, min(len(header.cells), shortest))  # some columns may have no name
    return sheet._replace(rows=rows, header=Row(header.line, header.cells[:width]), width=width), is_table


def _asked_for(cells: list[str], request: Request) -> bool:
    """Whether this row holds the column names that the caller gave."""
    wanted = [name for name in (request.source, request.target, request.weight) if isinstance(name, str)]
    return bool(wanted) and set(map(key_of, wanted)) <= set(map(key_of, cells))


def _count_titles(rows: list[Row], request: Request) -> int:
    """Titles stand above a row that names the columns, or fill fewer cells than the rows below and no node."""
    last = {cell: n for n, row in enumerate(rows) for cell in row.cells if cell}
    for n, row in enumerate(rows[:30]):
        rivals = [
            above.cells for above in rows[:n] if len(above.cells) == len(row.cells) and all(above.cells)
        ]
        plain = n < 3 and {"source", "target"} <= set(map(key_of, row.cells))
        named = names_ends(row.cells) and names_columns(row.cells) and (plain or not rivals)
        if _asked_for(row.cells, request) or (named and all(last[cells[0]] <= n for cells in rivals)):
            return n
    lower = rows[len(rows) // 2 :]
    width = mode(len(row.cells) for row in reversed(lower))
    used = {i for row in lower for i, cell in enumerate(row.cells) if cell}
    for n, (row, below) in enumerate(zip(rows[:30], rows[1:], strict=False)):
        filled = {i for i, cell in enumerate(row.cells) if cell}
        no_corner = len(filled) == width - 1 > 1 and any(map(is_number, below.cells))
        full = filled | {0} >= used and filled != {0}
        if (full and row.length <= width) or ((full or no_corner) and below.line == row.line + 1):
            return n
        if any(last.get(cell, n) > n for i, cell in enumerate(row.cells) if not (i and is_number(cell))):
            return n
    return len(rows) - 1 if len(rows) <= 30 else 0


def _with_corner(sheet: Sheet, request: Request) -> Row:
    """R writes no name above the row names, so that its header is one cell short."""
    (line, cells), labels = sheet.rows[0], [row[0] for row in sheet.body[1:]]
    longer = [row for row in sheet.body if len(row) == len(cells) + 1]
    short = cells[0] and 2 * len(longer) > len(labels) and any(row[-1] for row in longer)
    if not short or request.index is False:
        return sheet.rows[0]
    if request.index or set(labels) == set(cells) or _start_with_names(cells, longer, sheet):
        return Row(line, ["", *cells])
    return sheet.rows[0]


def _start_with_names(header: list[str], rows: list[list[str]], sheet: Sheet) -> bool:
    """Whether the extra cell of these rows is surely their first, and not their last or half of a number."""
    labels, *columns = map(list, zip(*rows, strict=True))
    in_quotes = f'\n"{labels[0]}"' in sheet.text
    halves = all(any(is_number(sheet.sep.join(pair)) for pair in pairwise(row[1:])) for row in rows)
    sizes = len(header) < 4 and all(map(is_number, header))  # of nodes and edges
    if sizes or len(set(labels)) < len(labels) or (halves and not in_quotes):
        return False
    of_a_table = mostly_numbers(columns[0]) and mostly_numbers(columns[-1]) and not names_columns(header)
    if not "".join(labels).isdigit():
        return of_a_table
    shifted = any(is_weight(a) and not mostly_numbers(b) for a, b in zip(header[1:], columns, strict=False))
    return in_quotes or shifted or (len(labels) > 2 and counts(labels)) or (of_a_table and len(header) > 3)


def _is_header(cells: list[str], body: list[list[str]], request: Request) -> bool:
    """A header has usual names that are no nodes below it, a word above numbers, or no name above an index."""
    if len(cells) > 2 and cells == ["", *map(str, range(len(cells) - 1))]:  # pandas' own names
        return True
    if cells[-1] == "0" and names_ends(cells[:-1], False):  # and its name for the values of a Series
        cells = cells[:-1]
    names, seen = [cell for cell in cells if cell], {cell for row in body for cell in row}
    if any(map(is_number, names)) or len(names) < 2:
        return False
    if {"source", "target"} <= set(map(key_of, names)) or _asked_for(names, request) or cells in body:
        return names_columns(cells) or cells not in body or any(map(is_number, seen))
    if seen.intersection(names[:2]):
        return False
    series = re.compile(key_of(names[0]).removesuffix("1") + r"\d+")  # gene1 is a node if gene7 is one
    if names_columns(cells) and not (names[0][-1] == "1" and any(map(series.fullmatch, map(key_of, seen)))):
        return True
    for column, name in enumerate(cells):
        below = [row[column] for row in body if column < len(row)]
        word = (name or not column) and not _FAILED_NUMBER(name.lower())
        if word and mostly_numbers(below) and any(map(is_number, below)):
            return True
    return False


def _commented_header(sheet: Sheet, request: Request) -> Row | None:
    """A comment with a name for each column, unless the first row has them."""
    first, *body = [row.cells for row in sheet.rows]
    bare_table = request.format == "table" and is_number(first[0]) and not request.header
    if request.header is False or bare_table or not first[0] or _is_header(first, body, request):
        return None
    for row in reversed(sheet.comments):
        if row.length == sheet.rows[0].length and not any(map(is_number, row.cells)):
            prose = sheet.sep == SPACES or (sheet.sep != "\t" and " " in row.cells[-1])
            usual = names_ends(row.cells) and not (prose and "to" in row.cells[2:])  # as in "from A to B"
            last = row is sheet.comments[-1] and (not prose or request.header)
            if usual or last or _asked_for(row.cells, request):
                return row
    return None
