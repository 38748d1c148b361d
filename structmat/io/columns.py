"""Which columns of an edge list hold the source, the target and the weight. What is in doubt is refused."""

from __future__ import annotations

import functools
import re
from collections import defaultdict

from .cells import is_number
from .request import Request, quoted

_NODE = "n?id|index|name|label|symbol|node|vertex|gene|protein|neuron|cell|body|root|pt|station|user|item"
_SOURCE = "source|src|from|orig|origin|start|sender|pre|presynaptic|parent|regulator|tf|citing|u|col"
_TARGET = "target|tgt|trg|dst|dest|destination|to|end|receiver|recipient|post|postsynaptic|child|cited|v|row"
_WEIGHT = (
    "weight|wt|w|value|val|score|count|strength|distance|dist|cost|rating|flow|capacity|freq|frequency|amount"
)
_END = re.compile(f"((?:{_NODE})*)(?:({_SOURCE})|{_TARGET})((?:{_NODE})*)")
_VAGUE = re.compile("u|v|col|row|start|end").fullmatch  # so `row,from,to` runs from `from` to `to`
_OF_NODES = re.compile(f"({_NODE}|{_SOURCE}|{_TARGET}|var|person|author|city|term|pathway)+").fullmatch
_OF_WEIGHTS = re.compile(f"(edge|combined|syn)?({_WEIGHT})s?").fullmatch
_TAG = re.compile("id|index|key|type|label|class|group|layer|category|year|date|timestamp").fullmatch
_LIKE_A_WEIGHT = re.compile(r"(?i)[-+−($€£ ]*\.?\d(?!\d*[-/:.]\d+[-/:.]\d|\d*:\d)|-?(?:nan|inf)$").match
# A year, a date such as 20240131, or Unix time.
_TIME = re.compile(r"((18|19|20)\d\d((0[1-9]|1[012])[0-3]\d)?|([6-9]|1\d)\d{8}(\d{3})?)(\.0)?").fullmatch
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?:\d\d)\b").match
Roles = dict[str, int]  # the column of the source, the target and so on
Columns = dict[int, list[str]]  # the cells that each column has in the first rows, without the blank ones


@functools.lru_cache(1024)
def _words(name: str) -> list[str]:
    """`bodyId_pre (nm)` has the words body, id and pre."""
    spaced = re.sub(r"[(\[].*|(?<=[a-z])(?=[A-Z])", " ", name[:200])
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def _key(name: str) -> str:
    return "".join(_words(name))


def _end(name: str) -> tuple[str, str]:
    """The end that a name speaks of, if any, and the rest of the name: `to_city` is a target and a city."""
    words = _words(name)
    for i, found in enumerate(map(_END.fullmatch, words)):
        if found:
            words = [*words[:i], found[1], found[3], *words[i + 1 :]]
            return "source" if found[2] else "target", "".join(words)
    return "", ""


def _pairs(names: list[str], numbered: bool = True) -> list[tuple[int, int]]:
    """The columns that are named as a source and its target, or as gene1 and gene2 with no third, in order."""
    places = {tuple(_words(name)): i for i, name in reversed(list(enumerate(names)))}
    ends = defaultdict(list)
    for i in places.values():
        role, rest = _end(names[i])
        if not (is_weight(rest) or re.search("time|date|year|type", rest)):
            ends[role, "" if _OF_NODES(rest) else rest].append(i)
    rests = {rest for _, rest in ends}
    pairs = [(s, t) for rest in rests for s in ends["source", rest][-9:] for t in ends["target", rest][-9:]]
    for words in (words for words in places if numbered and words[-1:] in [("1",), ("a",)]):
        second, third = (places.get((*words[:-1], chr(ord(words[-1]) + n))) for n in (1, 2))
        if second is not None and third is None and any(map(_OF_NODES, words[:-1])):
            pairs.append((places[words], second))

    def rank(pair: tuple[int, int]) -> tuple[int, ...]:
        a, b = (names[i] for i in pair)
        unlike = _end(a)[1] != _end(b)[1] or bool(_VAGUE(_key(a))) != bool(_VAGUE(_key(b)))
        return (_key(a), _key(b)) != ("source", "target"), unlike, max(pair), -min(pair)

    return sorted(pairs, key=rank)


def names_ends(names: list[str], numbered: bool = True) -> bool:
    return bool(_pairs(names, numbered))


def names_columns(names: list[str], numbered: bool = True) -> bool:
    """Whether the words alone show this row to be an edge list's header."""
    plain = len(names) > 1 and all(_OF_NODES(_key(name)) for name in names[:2])
    usual = plain or names_ends(names, numbered) or any(map(is_weight, names))
    return usual and not any(map(is_number, names))


def is_weight(name: str) -> bool:
    return bool(_OF_WEIGHTS(_key(name)))


def is_tag(name: str) -> bool:
    """Whether numbers under this name sort the edges, and do not weigh them."""
    return _key(name) in ("time", "day", "month") or any(map(_TAG, _words(name)[-1:]))


def is_index(name: str) -> bool:
    """As pandas and R head their row numbers, and as pandas reads that heading back."""
    return not name or name.startswith("Unnamed: 0")


def counts(cells: list[str]) -> bool:
    """Whether these count from 0 or from 1."""
    return any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))


def are_measures(cells: list[str]) -> bool:
    """Whether these are fractions or dates, which name no nodes."""
    fractions = all(map(is_number, cells)) and any(re.search(r"[.,]\d*[1-9]\d*$|[eE]-", c) for c in cells)
    return fractions or (bool(cells) and all(map(_DATE, cells)))


def _overlap(a: list[str], b: list[str]) -> float:
    return len(set(a) & set(b)) / max(len({*a, *b}), 1)


def _same_range(a: list[str], b: list[str]) -> float:
    """The share of their joint range that two columns of whole numbers both cover. A sample's ids rarely repeat."""
    if not (a and b and all(map(str.isdecimal, a + b))):
        return 0
    lows, highs = (sorted(end(map(float, cells)) for cells in (a, b)) for end in (min, max))
    return (highs[0] - lows[1]) / max(highs[1] - lows[0], 1)


def find_columns(header: list[str], body: list[list[str]], width: int, request: Request) -> Roles:
    """The column of each role, from the header, if there is one, and the first rows."""
    names, asked = header or [""] * width, request.given("source", "target", "weight")
    named = names_columns(header) or names_ends(header, False)
    square = len(body) == width > 2 and all(sum(map(is_number, row)) == width for row in body)
    mask = len(body) > 3 and {cell for row in body for cell in row} <= {"0", "1"}
    if (square or mask) and not (asked or request.given("format", "bipartite", "nodes") or named):
        raise ValueError("These numbers could be edges or a matrix. Pass format='edges' or format='table'.")
    given = {role: getattr(request, role) for role in asked if getattr(request, role) is not False}
    chosen = {role: _given(column, role, header, width) for role, column in given.items()}
    if len(set(chosen.values())) < len(chosen):
        raise ValueError(f"source=, target= and weight= must be different columns, but are {chosen}.")
    cells = {i: [row[i] for row in body if i < len(row) and row[i]] for i in range(width)}
    free = {i: cells[i] for i in cells if i not in chosen.values() and (cells[i] or names[i])}
    numbering = bool(header) and width > 2 and (is_index(names[0]) or _key(names[0]) in ("edge", "no"))
    if numbering if request.index is None else request.index:
        free.pop(0, None)
    if not {"source", "target"} <= chosen.keys():
        by_name = _named_ends(names, free, chosen)
        ends, doubt = by_name or _first_ends(names, free, chosen)
        if len(chosen | ends) - ("weight" in chosen) < 2:
            raise ValueError(
                f"An edge needs a source and a target column, but the first row is {quoted(header or body[0])}. "
                "Pass sep= if it was split wrongly, source= and target=, or skip_rows= for a title."
            )
        if doubt:
            raise ValueError(
                f"The columns {[names[i] or i for i in ends.values()]} may not be the edges' ends: {doubt}. Pass "
                "source= and target=, or format='table' if this is a matrix."
            )
        if not by_name and len(ends) == 2 and _could_follow_ids(names, free, sorted(ends.values())):
            ends["id"] = min(ends.values())  # all rows must show that it is none
        chosen |= ends
    others = {i: free[i] for i in free if i not in chosen.values()}
    if (weight := find_weight(names, others, request, min(chosen.values()))) is not None:
        chosen["weight"] = weight
    for i in others if not request.given("symmetric", "bipartite") else []:
        if _key(names[i]) == "type" and {"directed", "undirected"} & set(map(str.lower, cells[i])):
            chosen["type"] = i
    return chosen


def _named_ends(names: list[str], free: Columns, chosen: Roles) -> tuple[Roles, str] | None:
    """The first pair that is named as ends, and any doubt: a bare start and end may be a row's times."""
    for pair in _pairs(names):
        ends = dict(zip(("source", "target"), pair, strict=True))
        if not all(i == chosen[role] if role in chosen else i in free for role, i in ends.items()):
            continue
        key, cells = _key(names[pair[0]]), [cell for i in pair for cell in free.get(i, [])]
        if key == "source" or (_OF_NODES(key) and re.search(_NODE, key)):
            return ends, ""
        if _OF_NODES(key) or not are_measures(cells):
            others = [i for i in free if not (i in pair or is_weight(names[i]) or is_tag(names[i]))]
            others = [i for i in others if not are_measures(free[i])]
            late = len(others) > 1 and (others[1] < min(pair) or all(_TIME(c) or _DATE(c) for c in cells))
            doubt = late and all(cell[0].isdigit() for cell in cells)
            return ends, f"{quoted([names[i] for i in others])} could be too" if doubt else ""
    return None


def _first_ends(names: list[str], free: Columns, chosen: Roles) -> tuple[Roles, str]:
    """The first columns, and any doubt. An id that numbers the edges is taken out of `free`."""
    roles = [role for role in ("source", "target") if role not in chosen]
    rest = [i for i in free if (free[i] or _end(names[i])[0]) and not is_weight(names[i])]
    if len(rest) > 2 and _key(names[rest[0]]) in ("id", "idx", "index", "edgeid"):
        ids, u, v = (free[i] for i in rest[:3])
        linked = _overlap(u, v) > (0 if counts(ids) else _overlap(ids, u))
        if len(set(ids)) == len(ids) and (linked or not any(map(is_number, u + v))):
            del free[rest.pop(0)]
    first = rest[: len(roles)]
    said = [_end(names[i])[0] for i in first]
    backwards = said in (["target", ""], ["", "source"], ["target", "source"])
    ends = dict(zip(roles, first[::-1] if backwards else first, strict=False))
    for i in (i for i in first if are_measures(free[i]) or _key(names[i]) == "type"):
        return ends, f"one holds {quoted(free[i][:3])}"
    rivals = [names[i] or i for i in rest[2:] if len(first) == 2 and _could_be_an_end(names, free, first, i)]
    return ends, f"{quoted(rivals)} could be one too" if rivals else ""


def _could_be_an_end(names: list[str], free: Columns, first: list[int], other: int) -> bool:
    """Whether another column could take the place of one of the `first` two."""
    (u, v), w = (free[i] for i in first), free[other]
    named = [_OF_NODES(_key(names[i])) for i in (*first, other)]
    if are_measures(w) or (all(named[:2]) and not named[2]):
        return False
    if not any(map(_LIKE_A_WEIGHT, w)):  # names, which are no nodes if the first two are one set without them
        return _overlap(u + v, w) > 0 or not (_overlap(u, v) > 0 or all(map(is_number, u + v)))
    if len(u) < 3 or not all(map(str.isdigit, v + w)):
        return False
    linked, rival = _overlap(u, v), _overlap(v, w)
    if rival > max(linked, 0.5) or (linked < 0.5 and all(map(_TIME, u)) and not all(map(_TIME, v))):
        return True
    path = len(set(v)) == len(v) and linked >= 0.5 and linked > rival
    like_nodes = max(_same_range(v, w), _same_range(u + v, w)) > 0.5
    numbering = is_tag(names[first[0]]) or (counts(u) and any(names)) or _are_serial(u)
    return len(set(u)) == len(u) and (like_nodes or numbering) and not path


def _could_follow_ids(names: list[str], free: Columns, first: list[int]) -> bool:
    """Whether the second of these columns and a later one could be the ends. Numbers after two words are weights."""
    if all(_OF_NODES(_key(names[i])) for i in first) or not any(all(map(is_number, free[i])) for i in first):
        return False
    later = [i for i in free if i > first[1] and free[i] and not (is_weight(names[i]) or is_tag(names[i]))]
    return not all(are_measures(free[i]) for i in later)


def _are_serial(cells: list[str]) -> bool:
    """Whether distinct whole numbers rise, or lie so close together that some would repeat by chance."""
    ids = list(map(float, cells)) if len(cells) > 9 and all(map(str.isdecimal, cells)) else []
    return bool(ids) and (ids == sorted(ids) or len(ids) ** 2 > 8 * (max(ids) - min(ids)))


def find_weight(names: list[str], columns: Columns, request: Request, first_end: int = 0) -> int | None:
    """The column that is given or named so, or else the only one of numbers. An id that counts the rows is none."""
    if request.weight is not None:
        return None if request.weight is False else _given(request.weight, "weight", names, len(names))
    named = [i for i in columns if _key(names[i]) == "weight"] or [i for i in columns if is_weight(names[i])]
    numeric = [i for i, cells in columns.items() if any(map(_LIKE_A_WEIGHT, cells))]
    found = named or [i for i in numeric if not (is_tag(names[i]) and counts(columns[i]))]
    if len(found) > 1:
        raise ValueError(
            f"The weight could be any of the columns {quoted([names[i] or i for i in found])}. Pass weight= to "
            "pick one, weight=False for none, or format='table' if this is a matrix."
        )
    for i in found if not named else []:
        if _are_ids_or_times(names[i], columns[i], i < first_end):
            raise ValueError(
                f"The column {names[i] or i!r} could hold weights, or else ids, kinds or times. Pass "
                f"weight={names[i] or i!r} or weight=False."
            )
    return found[0] if found else None


def _are_ids_or_times(name: str, cells: list[str], before_the_ends: bool) -> bool:
    numbering = len(set(cells)) == len(cells) if before_the_ends else len(cells) > 9 and counts(cells)
    padded = any(re.match(r"0\d", cell) for cell in cells)  # as in a postal code
    suspect = numbering or padded or "time" in _words(name) or _key(name).endswith("id")
    return is_tag(name) or all(map(_TIME, cells)) or (suspect and "".join(cells).isdigit())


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
