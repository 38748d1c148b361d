"""Which columns of an edge list hold the source, the target and the weight."""

from __future__ import annotations

import re
from typing import NamedTuple

from ._layout import Layout, columns_named, key_of, numbered_pair
from ._numbers import is_number
from ._request import Request
from ._text import quoted

_ROW_NUMBER = re.compile("|unnamed0|id|index|no|edge|edgeid")
_NO_WEIGHT = re.compile(
    "|unnamed[0-9]+|.*(?:id|index|type|label|name|key|class|kind|group|layer|category|year|date|time|timestamp)"
)
_LIKE_A_WEIGHT = re.compile(r"[-+−($€£ ]*\.?\d(?!\d*[-/:.]\d+[-/:.]\d|\d*:\d)|-?(?:nan|inf)$", re.IGNORECASE)


class Columns(NamedTuple):
    source: int
    target: int
    weight: int | None


def find_columns(layout: Layout, request: Request) -> Columns:
    first = layout.header or layout.body[0]
    names = layout.header.cells[: layout.width] if layout.header else []
    cells = [
        [row.cells[i] for row in layout.body if i < len(row.cells) and row.cells[i]]
        for i in range(layout.width)
    ]
    chosen: dict[str, int] = {}
    for role in request.given("source", "target", "weight"):
        if getattr(request, role) is not False:
            chosen[role] = _given(getattr(request, role), role, names, layout)
    if len(set(chosen.values())) < len(chosen):
        raise ValueError(
            f"source=, target= and weight= must be different columns, but are {chosen}. Change one."
        )
    for role, found in _by_name(names, chosen).items():
        if getattr(request, role) is None and found:
            if len(found) > 1:
                raise _several(role, found, names, first.line)
            chosen[role] = found[0]

    free = [i for i in range(layout.width) if i not in chosen.values() and (cells[i] or not layout.body)]
    open_roles = [role for role in ("source", "target") if role not in chosen]
    if names and len(free) > len(open_roles) and _ROW_NUMBER.fullmatch(key_of(names[free[0]])):
        numbers = cells[free[0]]
        if len(set(numbers)) == len(numbers) and all(map(is_number, numbers)):
            free = free[1:]
    blank_end = (
        not names and len(open_roles) == 2 and len(free) == 2 < layout.width and is_number(cells[free[1]][0])
    )
    if len(free) < len(open_roles) or blank_end:
        raise ValueError(
            f"An edge needs a source and a target column, but line {first.line} is {quoted(first.cells)}. Pass "
            "sep= if its cells were not split rightly, source= and target= to pick the columns, or skip_rows= "
            "if it is a title."
        )
    chosen |= zip(open_roles, free, strict=False)
    free = free[len(open_roles) :]
    if request.format is None and not names and not request.given("source", "target", "weight"):
        _refuse_bare_matrix(layout)
    if len(open_roles) == 2 and free:
        _check_ends(cells[chosen["source"]], cells[chosen["target"]], {i: cells[i] for i in free}, first.line)
    if request.weight is None and "weight" not in chosen:
        found = [i for i in free if any(map(_LIKE_A_WEIGHT.match, cells[i]))]
        found = [i for i in found if not (names and _NO_WEIGHT.fullmatch(key_of(names[i])))]
        if len(found) > 1:
            raise _several("weight", found, names, first.line)
        chosen |= zip(["weight"], found, strict=False)
    return Columns(chosen["source"], chosen["target"], chosen.get("weight"))


def _by_name(names: list[str], chosen: dict[str, int]) -> dict[str, list[int]]:
    """For each role, the columns that are named for it and not yet taken."""
    found = {role: columns_named(role, names) for role in ("source", "target", "weight")}
    ends = found["source"] + found["target"]
    plain = {"source", "target"} <= set(map(key_of, names))
    if not plain and (pair := numbered_pair(names)):
        found |= {"source": pair[:1], "target": pair[1:]}
    elif len(ends) == 1 and not chosen.keys() & {"source", "target"}:
        # Alone and behind two other columns, "source" is where a row came from and "v" is a value.
        before = [
            i
            for i in range(ends[0])
            if i not in found["weight"] and not _ROW_NUMBER.fullmatch(key_of(names[i]))
        ]
        if len(before) > 1:
            found |= {"source": [], "target": []}
    return {role: [i for i in columns if i not in chosen.values()] for role, columns in found.items()}


def _given(column: str | int, role: str, names: list[str], layout: Layout) -> int:
    if isinstance(column, int):
        found = [column] if column < layout.width else []
    else:
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if name.casefold() == column.strip().casefold()]
    if len(found) != 1:
        columns = f"the columns {quoted(names)}" if names else f"{layout.width} columns and no header"
        raise ValueError(
            f"{role}={column!r} must pick one column, but the file has {columns}. Pass a name or a number from "
            "0, or header=True if the first row holds the names."
        )
    return found[0]


def _several(role: str, found: list[int], names: list[str], line: int) -> ValueError:
    options = [names[i] for i in found] if names else found
    others = ", weight=False for none, or format='table' if this is a matrix" if role == "weight" else ""
    return ValueError(
        f"The {role} could be any of the columns {quoted(options)} of line {line}. Pass {role}= to pick one{others}."
    )


def _check_ends(sources: list[str], targets: list[str], others: dict[int, list[str]], line: int) -> None:
    """The first two columns are not the ends if one holds measures, or if a later one holds their names."""
    for cells in (sources, targets):
        fractions = [cell for cell in cells if re.search("[.,][0-9]*[1-9]", cell)]
        if fractions and all(map(is_number, cells)) and any(cell.lstrip("-").isdigit() for cell in cells):
            raise ValueError(
                f"From line {line} on, one of the first two columns holds numbers such as {quoted(fractions[0])}, "
                "so they may not be the edge's ends. Pass source= and target=, or format='table'."
            )
    if set(sources).isdisjoint(targets):
        for column, cells in others.items():
            shared = {*sources, *targets}.intersection(cells)
            if not all(map(is_number, shared)):
                raise ValueError(
                    f"From line {line} on, column {column} (counting from 0) holds nodes such as "
                    f"{quoted(min(shared))}, so the first two may not be the edge's ends. Pass source= and target=."
                )


def _refuse_bare_matrix(layout: Layout) -> None:
    cells = [cell for row in layout.body for cell in row.cells[: layout.width]]
    if len(layout.body) == layout.width > 2 and all(map(is_number, cells)):
        ends = [tuple(row.cells[:2]) for row in layout.body]
        whole = all(cell.isdigit() for pair in ends for cell in pair)
        if layout.width > 3 or not whole or set(cells) <= {"0", "1"}:
            raise ValueError(
                f"The {layout.width} rows of {layout.width} numbers from line {layout.start} on could be edges or "
                "a matrix without labels. Pass format='edges' or format='table'."
            )
