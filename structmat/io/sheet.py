"""From text to cells: quotes, the separator, comments, the first rows, and then all rows through pandas."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from .._util.arrays import Array
from .._util.threads import map_in_threads
from .cells import is_number, tidy
from .columns import names_columns
from .request import Request, line_at, quoted

SPACES = " "  # as a separator: any run of spaces and tabs
SAMPLE = 200
_PIECE = 2**21
_RULE = r"(?m)^[ |+:]*+---[-+|: \t]*+$"  # as Markdown and database shells draw under a header
_QUOTED = r'"(?>[^"]++|"")*+"'  # before Python 3.11.5, `*+` is right only on a group that is atomic


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def length(self) -> int:
        """Without the blank cells at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)


class Sheet(NamedTuple):
    """Text with each row on one line. Comments and skipped lines are blank, so that lines keep their numbers."""

    text: str
    sep: str
    rows: list[Row]  # the first ones that hold anything, tidy
    comments: list[Row]  # those above the first row, which may name the columns
    margin: int = 0  # the empty columns to the left, which `rows` leave out
    header: Row = Row(0, [])
    width: int = 0

    @property
    def body(self) -> list[list[str]]:
        return [row.cells for row in self.rows]

    def below(self, top: int) -> Sheet:
        """Without the first `top` rows, and without the leading columns that are then empty."""
        empty = min(next(i for i, cell in enumerate(row.cells) if cell) for row in self.rows[top:])
        rows = [Row(line, cells[empty:]) for line, cells in self.rows[top:]]
        return self._replace(rows=rows, margin=self.margin + empty)

    def cells(self, labels: list[int], **options: Any) -> Any:
        """All rows from the first of `rows` on, as a DataFrame indexed by line.

        The columns `labels` hold text, or integers where those were written in their one plain spelling.
        """
        import pandas as pd

        start = self.rows[0].line if self.rows else len(self.text) + 2
        starts = (found.start() for found in re.finditer(r"(?m)^", self.text))
        cuts = _cuts(self.text, next(itertools.islice(starts, start - 1, None), len(self.text)), _PIECE)
        pieces = map_in_threads(
            torch.get_num_threads(), lambda a, b: self._piece(a, b, labels, options), cuts, cuts[1:]
        )
        for frame, n_lines in pieces:
            frame.index += start
            start += n_lines
        return pd.concat([frame for frame, _ in pieces if len(frame)] or [frame]).loc[:, 0 : self.width - 1]

    def _piece(self, begin: int, end: int, labels: list[int], options: Any) -> tuple[Any, int]:
        """The rows and the number of lines. pandas pads short rows, so uneven ones are checked one by one."""
        text, width = self.text[begin:end], self.width
        most = max([width, *(len(row.cells) for row in self.rows[-1:])])  # all may end in blank cells
        if most < 8 or most * text.count("\n") <= len(text):
            with contextlib.suppress(ValueError):
                frame = self._parse(text, most, labels, options)
                outer = [*range(-self.margin, 0), *range(width, most)]
                if not _blank(frame[width - 1]).any() and all(_blank(frame[i]).all() for i in outer):
                    return frame, len(frame)
        rows, stop = {}, self.margin + width
        for n, line in enumerate(text.split("\n")):
            cells = _split(line, self.sep)
            if not any(map(_value, cells)):
                continue
            if len(cells) < stop or any(map(_value, cells[: self.margin] + cells[stop:])):
                number = line_at(self.text, begin) + n
                raise ValueError(
                    f"Line {number} has {len(cells)} cells where {stop} are expected: {quoted(line)}. Correct it, "
                    f"or pass skip_rows=[{number}] if it is no data, sep= if the separator is not {self.sep!r}, "
                    "index=True if only the header lacks a first cell, as R writes it, or format='adjlist' if each "
                    "line is a node and its neighbours."
                )
            rows[n] = self.sep.join(cells[:stop]) + "\n"
        return self._parse("".join(rows.values()), width, labels, options).set_axis(list(rows)), n

    def _parse(self, text: str, width: int, labels: list[int], options: Any) -> Any:
        import pandas as pd

        # After a first row of full width, pandas refuses a longer one and does not take it to have an index.
        data = (self.sep.join("0" * (self.margin + width)) + "\n" + text).encode(errors="replace")
        options = options | ({"low_memory": False} if self.sep.isascii() else {"engine": "python"})
        options |= {"float_precision": "round_trip"} if pd.__version__ < "3.1" and self.sep.isascii() else {}
        options |= {"sep": self.sep.strip(SPACES) or r"\s+", "names": pd.Index(range(-self.margin, width))}
        options |= {"skipinitialspace": True, "keep_default_na": False, "skip_blank_lines": False}
        frame = pd.read_csv(io.BytesIO(data), **options)[1:].reset_index(drop=True)
        converted = [i for i in labels if pd.api.types.infer_dtype(frame[i]) != "string"]
        if converted and not _are_plain([frame[i].to_numpy() for i in converted], data, self.sep):
            as_text = options.get("dtype", {}) | dict.fromkeys(converted, object)
            return self._parse(text, width, [], options | {"dtype": as_text})
        return frame


def _cuts(text: str, start: int, size: int) -> list[int]:
    """The bounds of one or more pieces of whole lines, which fit the cache."""
    cuts = [start]
    while len(cuts) == 1 or cuts[-1] < len(text):
        cuts.append(text.find("\n", cuts[-1] + size) + 1 or len(text))
    return cuts


def _blank(column: Any) -> Array:
    return column.isna().to_numpy() | (column.dtype.kind == "O" and (column == "").to_numpy())


def _are_plain(columns: list[Array], data: bytes, sep: str) -> bool:
    """Whether these are integers of up to 18 digits, and no cell is -0 or starts with a plus or a padding zero."""
    if any(column.dtype != np.int64 or column.view(np.uint64).max(initial=0) >= 10**18 for column in columns):
        return False
    codes = np.frombuffer(data, np.uint8)
    leads = codes[2:] - ord("0") < 10  # a digit follows
    leads &= (codes[1:-1] == ord("0")) | (codes[1:-1] == ord("+"))
    leads &= (codes[:-2] <= ord('"')) | (codes[:-2] == sep.encode()[-1])
    return not (leads.any() or (b"-" in data and re.search(rb"-0+(?![.\d])", data)))


def _cell(sep: str, in_quotes: str = _QUOTED) -> str:
    """A regular expression for a cell and the separator after it. Only a quote at its start opens it."""
    if sep == SPACES:
        return rf'[ \t]*+(?:{in_quotes}|[^" \t\n][^ \t\n]*+)(?:[ \t]|$)'
    return rf' *+(?:{in_quotes} *+|(?!")[^{re.escape(sep)}\n]*+)(?:{re.escape(sep)}|$)'


def _split(line: str, sep: str) -> list[str]:
    """The cells as they are written, with their quotes."""
    if sep != SPACES and '"' not in line:
        return line.split(sep)
    cells = re.findall(_cell(sep) + "|.+", (line.rstrip(" \t") if sep == SPACES else line) + sep)
    return [cell[:-1].lstrip(" \t") if sep == SPACES else cell[:-1] for cell in cells if cell]


def _value(cell: str) -> str:
    return tidy(cell.strip()[1:-1].replace('""', '"') if cell.lstrip(" ").startswith('"') else cell)


def _values(line: str, sep: str) -> list[str]:
    return list(map(_value, _split(line, sep)))


def open_sheet(text: str, request: Request) -> Sheet:
    sep, skip = request.sep, request.skip_rows or ()
    if hint := re.match(r'(?i)(\n*)"?sep=(.)"?[,;\t]*(?=\n)', text):  # Excel's
        sep, text = sep or hint[2], hint[1] + text[hint.end() :]
    marks = ["#", "%"] if request.comment is None else [request.comment] if request.comment else []
    comment = rf"[ \t]*+(?:{'|'.join(map(re.escape, marks)) or '(?!)'}).*"
    sep = sep or _separator(_without_lines(text, skip), comment)
    text = _without_lines(_on_single_lines(text, sep, comment) if '"' in text else text, skip)
    text = re.sub(_RULE, "", text) if "---" in text[: 2**14] else text
    filled = (found for found in re.finditer(r".+", text) if found[0].strip())
    sample = list(itertools.islice((found for found in filled if not re.match(comment, found[0])), SAMPLE))
    if not sample:
        raise ValueError(
            "The file is empty or has only comments. If its labels start with # or %, pass comment=''."
        )
    above = [line.strip(" ").lstrip("#%" + "".join(marks)) for line in text[: sample[0].start()].split("\n")]
    comments = [Row(number, _values(line, sep)) for number, line in enumerate(above, 1) if line.strip()]
    for mark in filter(text.__contains__, marks):
        text = _without_comments(mark, text, sep, sample, request)
    _require_closed_quotes(text)
    lines = enumerate(re.finditer(r"(?m)^.*", text), 1)
    every = (Row(number, _values(line[0], sep)) for number, line in lines)
    rows = list(itertools.islice((row for row in every if any(row.cells)), SAMPLE))
    if not rows:
        raise ValueError("The file has only empty cells. Export or download it again.")
    return Sheet(text, sep, rows, comments).below(0)


def ragged_rows(text: str, sep: str, request: Request) -> list[list[str]]:
    """The cells that hold anything, of rows of any length. Where spaces separate, a lone # starts a remark."""
    text = _without_lines(_on_single_lines(text, sep, "#.*"), request.skip_rows)
    _require_closed_quotes(text)
    rows = (list(filter(None, _values(line, sep))) for line in text.split("\n"))
    rows = (row[: row.index("#")] if sep == SPACES and "#" in row else row for row in rows)
    return list(filter(None, rows))


def _require_closed_quotes(text: str) -> None:
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise ValueError(
            f"Line {line} has a quote that does not close where its cell ends. Correct it, or pass "
            f"skip_rows=[{line}] if it is no data."
        )


def _without_lines(text: str, skip: Any) -> str:
    if not skip:
        return text
    lines = text.split("\n", min(len(skip) if isinstance(skip, range) else max(skip), len(text)))
    return "\n".join("" if number in skip else line for number, line in enumerate(lines, 1))


def _quotes_are_plain(text: str, sep: str) -> bool:
    """Whether each pair of quotes is on one line and encloses a whole cell."""
    codes = np.frombuffer(f"\n{text}\n".encode(errors="replace"), np.uint8)
    quotes = np.flatnonzero(codes[1:] == ord('"'))
    outside = codes.take(quotes[::2]).tobytes() + codes[2:].take(quotes[1::2]).tobytes()
    paired = not (np.searchsorted(quotes, np.flatnonzero(codes == ord("\n"))) & 1).any()
    return paired and not outside.translate(None, f'{sep}\n"'.encode())


def _on_single_lines(text: str, sep: str, comment: str) -> str:
    """Line ends in quotes become `\\r`, with a blank line for each. A NUL marks a quote that does not close."""
    if all(_quotes_are_plain(text[a:b], sep) for a, b in itertools.pairwise(_cuts(text, 0, 2**17))):
        return text  # the usual case, found quickly
    single = _cell(sep, r'(?>"[^"\n]*+")++')
    sound = rf"(?>(?:{comment}|(?>{single})*+[ \t]*+)(?:\n|\Z))*+"

    def mended(found: re.Match[str]) -> str:
        if found[2]:
            return found[1] + found[2].replace("\n", "\r") + "\n" * (found[2].count("\n") + 1)
        return found[1] + "\0\n" * bool(found[3])

    return re.sub(rf"(?m)({sound})(?:((?>{_cell(sep)})++[ \t]*+)$|(.*))\n?", mended, text)


def _separator(text: str, comment: str) -> str:
    """The one that splits most lines, and then most evenly. Commas inside numbers do not count."""
    in_quotes = rf"(?<![^\s;|,]){_QUOTED}(?![^\s;|,])"
    rows = (found[1] for found in re.finditer(rf'(?m)^{comment}|((?>[^"\n]++|{in_quotes}|")++)', text))
    sample = itertools.islice((row for row in rows if row and row.strip()), SAMPLE)
    bare = [re.sub(in_quotes, "_", row) for row in sample] or [""]
    widths = {sep: [line.count(sep) + 1 for line in bare if sep in line] for sep in "\t;|,"}
    even = {sep: max(Counter(counts).values(), default=0) for sep, counts in widths.items()}
    found = [sep for sep in widths if 2 * len(widths[sep]) >= len(bare) or all(sep in t for t in bare[-2:])]
    spaced = len({len(line.split()) for line in bare}) == 1
    in_numbers = all(is_number(word) for word in re.split(r"[\s;|]", " ".join(bare[-50:])) if "," in word)
    if in_numbers and "," in found and (len(found) > 1 or (spaced and len(bare[0].split()) > 2)):
        found.remove(",")
    rivals = [sep for sep in found if even[sep] == len(bare)]
    if len(rivals) > 1 and "\t" not in rivals:
        raise ValueError(f"Both {rivals[0]!r} and {rivals[1]!r} could separate {quoted(bare[0])}. Pass sep=.")
    best = max(found, key=lambda sep: (len(widths[sep]), even[sep]), default=SPACES)
    firsts = ["".join(line.split(None if best == SPACES else best)[:1]).strip() for line in bare]
    if all(re.fullmatch(r"[^:]+:|[(\[][^)\]]+", cell) for cell in firsts):
        raise ValueError(
            f"The colon or bracket in {quoted(bare[0])} may be no part of a label. Pass sep={best!r} if it is. If not, "
            "pass sep=':', or format='adjlist' for a node and its neighbours, or remove the brackets."
        )
    mixed = best == "\t" and spaced and re.search(r"\S +\S", "\n".join(bare))  # tabs here, and spaces there
    return SPACES if mixed and all(map(is_number, bare[-1].split())) else best


def _without_comments(mark: str, text: str, sep: str, sample: list[re.Match[str]], request: Request) -> str:
    """Blank the comment lines, and the remarks after weights or in rows that spaces separate."""
    sign, stop = re.escape(mark), text.find("\n", text.rfind(mark)) + 1 or len(text)
    head = text[:stop]  # most files have all marks at the top
    in_labels = request.comment is None and _starts_labels(mark, text, stop, sep, sample, request)
    head = re.sub(rf"(?m)^[ \t]*{sign}{'( .*)?$' if in_labels else '.*'}", "", head)
    remark = re.compile(rf'(?m)(?<! ) +{sign} [^"\n{sign[:2]}{re.escape(sep.strip())}]*$')
    if sep != SPACES and not request.comment and (first := remark.search(head)):
        rows = [_values(remark.sub("", line[0]), sep) for line in sample[1:] or sample]
        if not all(len(cells) > 2 and is_number(cells[-1]) for cells in rows):
            raise ValueError(
                f"{quoted(first[0])} could be a remark. Pass comment={mark!r}, or else comment=''."
            )
    return remark.sub("", head) + text[stop:]


def _starts_labels(mark: str, text: str, stop: int, sep: str, sample: list[Any], request: Request) -> bool:
    """Whether the marked lines that look like rows are rows, as their labels are in other columns too."""
    model, top, rows = _values(sample[-1][0].partition(f" {mark} ")[0], sep), sample[0].start(), {}
    headed = request.header or names_columns(_values(sample[0][0], sep))
    for found in re.finditer(rf"(?m)^ *+{mark}++[^\s{re.escape(sep)}].*", text[:stop]):
        cells = _values(found[0], sep)
        alike = all(is_number(a) or not a for a, b in zip(cells[1:], model[1:], strict=False) if is_number(b))
        heading = found.start() < top and (headed or names_columns(cells))
        if len(cells) == len(model) > 1 and cells[1] and alike and not heading:
            rows[found.start()] = cells
    lines = [line for line in text.split("\n") if mark in line] if rows else []
    if {cell for line in lines for cell in _values(line, sep)[1:]} & {cells[0] for cells in rows.values()}:
        return True
    block = sep == SPACES and len(rows) > 1 and max(rows) < top  # commented out, if it shares no node
    if rows and not (block and {cells[1] for cells in rows.values()}.isdisjoint(text[top:].split())):
        raise ValueError(
            f"Line {line_at(text, min(rows))} could be a comment or a row whose label is "
            f"{quoted(rows[min(rows)][0])}. Pass comment={mark!r} to skip such lines, or comment='' to read them."
        )
    return False
