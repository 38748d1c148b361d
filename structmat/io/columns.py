"""Which columns of an edge list hold the source, the target and the weight.

Names are matched whole. No choice leaves out a column of numbers without a warning.
"""

from __future__ import annotations

import functools
import re

from .numbers import is_number
from .request import Request, quoted

_NODE = "n?id|index|name|label|symbol|node|vertex|gene|protein|neuron|cell|body|root|pt|station|user|item"
_SOURCE = "source|src|from|orig|origin|start|sender|pre|presynaptic|parent|regulator|tf|citing|u|col"
_TARGET = "target|tgt|trg|dst|dest|destination|to|end|receiver|recipient|post|postsynaptic|child|cited|v|row"
_WEIGHT = (
    "weight|wt|w|value|val|score|count|strength|distance|dist|cost|rating|flow|capacity|freq|frequency|amount"
)
_ROLES = {
    "source": re.compile(f"({_NODE})*({_SOURCE})({_NODE})*"),
    "target": re.compile(f"({_NODE})*({_TARGET})({_NODE})*"),
    "weight": re.compile(f"(edge|combined|syn)?({_WEIGHT})s?"),
}
_OF_NODES = re.compile(f"({_NODE}|{_SOURCE}|{_TARGET}|var|person|author|city|term|pathway)+")
_TAGS = {"id", "index", "type", "label", "class", "group", "layer", "category", "year", "date", "timestamp"}
_LIKE_A_WEIGHT = re.compile(r"(?i)[-+−($€£ ]*\.?\d(?!\d*[-/:.]\d+[-/:.]\d|\d*:\d)|-?(?:nan|inf)$")


@functools.lru_cache(1024)
def _words(name: str) -> list[str]:
    """`bodyId_pre (nm)` has the words body, id and pre."""
    spaced = re.sub(r"[(\[].*|(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def _named(role: str, names: list[str]) -> list[int]:
    """The column that has the role's own name, or else those with one of its other names."""
    keys = ["".join(_words(name)) for name in names]
    exact = [i for i, key in enumerate(keys) if key == role]
    return exact or [i for i, key in enumerate(keys) if _ROLES[role].fullmatch(key)]


def _pairs(names: list[str]) -> list[tuple[int, int]]:
    """The columns with names such as gene1 and gene2, or node_a and node_b, where no third follows."""
    places = {tuple(_words(name)): i for i, name in enumerate(names)}
    firsts = [
        key for key in places if key[-1:] in [("1",), ("a",)] and any(map(_OF_NODES.fullmatch, key[:-1]))
    ]
    series = [[places.get((*key[:-1], chr(ord(key[-1]) + n))) for n in range(3)] for key in firsts]
    return [(a, b) for a, b, c in series if a is not None and b is not None and c is None]


def names_ends(names: list[str], pairs: bool = True) -> bool:
    return bool((_named("source", names) and _named("target", names)) or (pairs and _pairs(names)))


def names_columns(names: list[str], pairs: bool = True) -> bool:
    """Whether the words alone show this row to be an edge list's header."""
    plain = len(names) > 1 and all(_OF_NODES.fullmatch("".join(_words(name))) for name in names[:2])
    usual = plain or names_ends(names, pairs) or bool(_named("weight", names))
    return usual and not any(map(is_number, names))


def is_tag(name: str) -> bool:
    """Whether numbers under this name sort the edges, and do not weigh them."""
    return _words(name) == ["time"] or bool(_TAGS.intersection(_words(name)[-1:]))


def is_index(name: str) -> bool:
    """As pandas and R head their row numbers, and as pandas reads that heading back."""
    return not name or name.startswith("Unnamed: 0")


def _are_times(cells: list[str]) -> bool:
    """Years, or Unix times in seconds or milliseconds."""
    return all(re.fullmatch(r"(1[89]\d\d|20\d\d|([6-9]|1\d)\d{8}(\d{3})?)(\.0)?", cell) for cell in cells)


def find_columns(names: list[str], body: list[list[str]], width: int, request: Request) -> dict[str, int]:
    """The column of each role, from the header's `names`, if any, and the first rows."""
    shown = dict(enumerate(name or i for i, name in enumerate(names or [""] * width)))
    asked = {role: getattr(request, role) for role in request.given("source", "target", "weight")}
    chosen = {role: _given(value, role, names, width) for role, value in asked.items() if value is not False}
    if len(set(chosen.values())) < len(chosen):
        raise ValueError(f"source=, target= and weight= must be different columns, but are {chosen}.")
    cells = {i: [row[i] for row in body if i < len(row) and row[i]] for i in range(width)}
    named = [i for role in ("source", "target", "weight") for i in _named(role, names)]
    free = {i: column for i, column in cells.items() if (column or i in named) and i not in chosen.values()}
    if (bool(names) and is_index(names[0]) and width > 2) if request.index is None else request.index:
        free.pop(0, None)
    weights = [i for i in _named("weight", names) if i in free and request.weight is None]
    ends = _ends(names, {i: free[i] for i in free if i not in weights}, chosen, shown, request)
    if ends is None or (not names and not asked and len(free) == 2 < width and is_number(free[max(free)][0])):
        raise ValueError(
            f"An edge needs a source and a target column, but the first row is {quoted(names or body[0])}. "
            "Pass sep= or encoding= if it was split wrongly, source= and target=, or skip_rows= for a title."
        )
    if request.weight is not None:
        return chosen | ends
    numeric = [i for i in free if i not in ends.values() and any(map(_LIKE_A_WEIGHT.match, free[i]))]
    weights = weights or [i for i in numeric if not names or (names[i] and not is_tag(names[i]))]
    if len(weights) > 1:
        raise ValueError(
            f"The weight could be any of the columns {quoted([shown[i] for i in weights])}. Pass weight= to "
            "pick one, weight=False for none, or format='table' if this is a matrix."
        )
    for i in set(weights).difference(named):
        if _are_times(cells[i]) or ("time" in _words(str(shown[i])) and "".join(cells[i]).isdigit()):
            advice = f"Pass weight={shown[i]!r} or weight=False."
            request.warn(f"The column {shown[i]!r} was read as weights, but could hold times. {advice}")
    counts = [[str(start + n) for n in range(len(body))] for start in (0, 1) if names_ends(names)]
    left = [shown[i] for i in numeric if i not in weights and not (cells[i] in counts and is_tag(names[i]))]
    if left:
        request.warn(f"The numbers in the columns {quoted(left)} were left out. Pass weight= to pick one.")
    return chosen | ends | dict(zip(["weight"], weights, strict=False))


def _ends(
    names: list[str], free: dict[int, list[str]], chosen: dict[str, int], shown: dict, request: Request
) -> dict[str, int] | None:
    """The source and target that are not yet chosen: by their names, or else the first `free` columns."""
    roles = [role for role in ("source", "target") if role not in chosen]
    found = {role: [i for i in _named(role, names) if i in free] for role in roles}
    plain = [_words(names[i]) for role in roles for i in found[role]] == [[role] for role in roles]
    pairs = [pair for pair in _pairs(names) if set(pair) <= free.keys() and len(roles) == 2 and not plain]
    if pairs:
        found = {"source": [pair[0] for pair in pairs], "target": [pair[1] for pair in pairs]}
    elif len(roles) == 2 and not all(found.values()):  # alone and far back, a "source" is a row's origin
        found = {role: [i for i in found[role] if i in list(free)[:2]] for role in roles}
    for role in (role for role in roles if len(found[role]) > 1):
        options = quoted([shown[i] for i in found[role]])
        raise ValueError(f"The {role} could be any of the columns {options}. Pass source= and target=.")
    ends = {role: found[role][0] for role in roles if found[role]}
    rest, unnamed = [i for i in free if i not in ends.values()], [role for role in roles if role not in ends]
    if len(rest) < len(unnamed):
        return None
    if (
        names
        and len(rest) > len(unnamed)
        and "".join(_words(names[rest[0]])) in ("id", "idx", "index", "edgeid")
    ):
        ids = free[rest[0]]  # the edges' own numbers
        rest = rest[len(set(ids)) == len(ids) and all(map(is_number, ids)) :]
    ends |= zip(unnamed, rest, strict=False)
    if plain or len(roles) < 2:
        return ends
    u, v = free[ends["source"]], free[ends["target"]]
    texts = [i for i in rest[len(unnamed) :] if not any(map(_LIKE_A_WEIGHT.match, free[i]))]
    measures = [c for c in (u, v) if all(map(is_number, c)) and re.search("[.,]0*[1-9]", " ".join(c))]
    if not unnamed and texts and u and _are_times(u + v):
        why, refuse = "they look like years or times", True
    elif not unnamed and len(rest) > 1 and rest[1] < min(ends.values()):
        why, refuse = f"{shown[rest[0]]!r} and {shown[rest[1]]!r} come first", False
    elif unnamed and len(rest) > 2 and any(cell.lstrip("-").isdigit() for c in measures for cell in c):
        why, refuse = f"one holds numbers such as {quoted(measures[0][:3])}", True
    elif unnamed and texts and set(u).isdisjoint(v):
        why = f"they share no node, and the column {shown[texts[0]]!r} holds names too"
        refuse = any({*u, *v}.intersection(free[i]) for i in texts)
    else:
        return ends
    doubt = f"The columns {[shown[i] for i in ends.values()]} may not be the edges' ends: {why}."
    request.doubt(f"{doubt} Pass source= and target=.", refuse)
    return ends


def _given(column: str | int, role: str, names: list[str], width: int) -> int:
    found = [i for i in range(width) if column in (i, *names[i : i + 1])]
    loose = column.lstrip("# ").strip().casefold() if isinstance(column, str) else None
    found = found or [i for i, name in enumerate(names) if name.lstrip("# ").casefold() == loose]
    if len(found) != 1:
        columns = f"the columns {quoted(names)}" if names else f"{width} columns and no header"
        raise ValueError(
            f"{role}={column!r} must pick one column, but there are {columns}. Pass a name or a number from "
            "0, or header=True if the first row holds the names."
        )
    return found[0]
