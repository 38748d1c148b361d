"""From text to cells: the separator, comments, the first rows, and then all rows through pandas."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from .._util.arrays import Array
from .._util.threads import map_in_threads
from .columns import names_columns
from .labels import tidy
from .numbers import is_number
from .request import Request, quoted

SPACES = " "  # as a separator: any run of spaces and tabs
SAMPLE = 200
_PIECE = 2**21


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def length(self) -> int:
        """Without the blank cells at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)


class Sheet(NamedTuple):
    """Text in which comments and skipped lines are blank, so that lines keep their numbers."""

    text: str
    sep: str
    rows: list[Row]  # the first ones that hold anything, tidy
    comments: list[Row]  # those above the first row, which may name the columns

    def cells(self, start: int, width: int, labels: list[int], **options: Any) -> Any:
        """The rows from line `start` on, which must have `width` cells, as a DataFrame indexed by line.

        The columns `labels` hold text, or integers where those were written in their one plain spelling.
        """
        import pandas as pd

        text, quotes = self.text, '"' in self.text
        starts = (found.start() for found in re.finditer(r"(?m)^", text))
        edges = [next(itertools.islice(starts, start - 1, None), len(text))]
        while len(edges) == 1 or edges[-1] < len(text):  # pieces that fit the cache, and end outside quotes
            stop = text.find("\n", edges[-1] + _PIECE) + 1 or len(text)
            edges.append(len(text) if quotes and text.count('"', edges[-1], stop) % 2 else stop)
        pieces = map_in_threads(
            torch.get_num_threads(), lambda a, b: self._piece(a, b, width, labels, options), edges, edges[1:]
        )
        frame = pd.concat(pieces, ignore_index=True)
        frame.index += start
        last = frame.iloc[:, width - 1 :]
        blank = (last.isna() | (last == "")).to_numpy()
        suspects = blank[:, 0] | ~blank[:, 1:].all(axis=1)
        if quotes and text.count("\n", edges[0], -1) >= len(frame):  # a cell holds a line end
            breaks = np.array([sum(str(cell).count("\n") for cell in row) for row in frame.to_numpy()], int)
            frame.index += np.cumsum(breaks) - breaks
            suspects &= breaks == 0
            for line, row in frame[breaks > 0].iterrows():
                if any(self.sep in cell and "\n" in cell for cell in map(str, row)):
                    raise _open_quote(line)
        if not suspects.any():
            return frame
        lines = text.split(
            "\n", frame.index[suspects][-1]
        )  # pandas pads a short row, so only its line can tell
        suspects[suspects] = [not self._check(n, lines[n - 1], width) for n in frame.index[suspects].tolist()]
        return frame[~suspects]

    def _piece(self, begin: int, end: int, width: int, labels: list[int], options: Any, most: int = 0) -> Any:
        import pandas as pd

        text = self.text[begin:end]
        data = text.encode(errors="replace")
        most = max(most, width, len(next(_reader(text.split("\n", 9)[:9], self.sep))))
        options = options | ({"low_memory": False} if self.sep.isascii() else {"engine": "python"})
        options |= {"float_precision": "round_trip"} if pd.__version__ < "3.1" and self.sep.isascii() else {}
        options |= {"sep": self.sep.strip(SPACES) or r"\s+", "skipinitialspace": True, "names": range(most)}
        try:
            frame = pd.read_csv(io.BytesIO(data), keep_default_na=False, skip_blank_lines=False, **options)
        except pd.errors.ParserError as error:
            found, above = (
                re.search(r"line (\d+), saw (\d+)|row (\d+)", str(error)),
                self.text.count("\n", 0, begin),
            )
            if not found or found[3]:
                raise _open_quote(above + 1 + int(found[3] if found else 0)) from None
            self._check(above + int(found[1]), text.split("\n")[int(found[1]) - 1], width)
            return self._piece(begin, end, width, labels, options, int(found[2]))  # further cells are blank
        converted = [i for i in labels if pd.api.types.infer_dtype(frame[i]) != "string"]
        if converted and not _are_plain([frame[i].to_numpy() for i in converted], data, self.sep):
            as_text = options | {"dtype": options.get("dtype", {}) | dict.fromkeys(converted, object)}
            return self._piece(begin, end, width, [], as_text, most)
        return frame

    def _check(self, line: int, text: str, width: int) -> bool:
        """Whether a line holds anything. It must then have `width` cells, and any further ones blank."""
        cells = _split(text, self.sep)
        if any(cells) and (len(cells) < width or any(cells[width:])):
            raise ValueError(
                f"Line {line} has {len(cells)} cells where {width} are expected: {quoted(cells)}. Correct it, or "
                f"pass skip_rows=[{line}] if it is no data, sep= if the separator is not {self.sep!r}, or "
                "format='adjlist' if each line is a node and its neighbours."
            )
        return any(cells)


def _are_plain(columns: list[Array], data: bytes, sep: str) -> bool:
    """Whether these are integers of up to 18 digits, and no cell is -0 or starts with a plus or a padding zero."""
    if any(column.dtype != np.int64 or column.view(np.uint64).max(initial=0) >= 10**18 for column in columns):
        return False
    codes = np.frombuffer(b"\n" + data, np.uint8)
    opens = (codes[:-2] <= ord('"')) | (codes[:-2] == sep.encode()[-1])
    leads = (codes[1:-1] == ord("0")) | (codes[1:-1] == ord("+"))
    return not (re.search(rb"-0+(?![.\d])", data) or (opens & leads & (codes[2:] - ord("0") < 10)).any())


def _open_quote(line: int) -> ValueError:
    return ValueError(f"Line {line} has a quote that does not close where its cell ends. Correct it.")


def _reader(lines: list[str], sep: str, strict: bool = False) -> Any:
    lines = [line.replace("\t", " ").strip() for line in lines] if sep == SPACES else lines
    return csv.reader((line + "\n" for line in lines), delimiter=sep, skipinitialspace=True, strict=strict)


def _split(line: str, sep: str) -> list[str]:
    return [cell.strip() for cell in next(_reader([line], sep))]


def open_sheet(text: str, request: Request) -> Sheet:
    if skip := request.skip_rows:
        lines = text.split("\n", min(len(skip) if isinstance(skip, range) else max(skip), len(text)))
        text = "\n".join("" if number in skip else line for number, line in enumerate(lines, 1))
    sep = request.sep
    if hint := re.match(r'(?i)(\n*)"?sep=(.)"?[,;\t]*(?=\n)', text):  # Excel's
        sep, text = sep or hint[2], hint[1] + text[hint.end() :]
    marks = ("#", "%") if request.comment is None else (request.comment,) if request.comment else ()
    filled = (found for found in re.finditer(r".+", text) if found[0].strip())
    sample = list(itertools.islice((m for m in filled if not m[0].lstrip().startswith(marks)), SAMPLE))
    if not sample:
        raise ValueError(
            "The file is empty or has only comments. If its labels start with # or %, pass comment=''."
        )
    if re.search(r"[ \t,;]\{(?:'.*)?\}\s*$", sample[0][0]):
        return open_sheet(_without_attributes(text, request), request)
    sep, top = sep or _separator([found[0] for found in sample]), sample[0].start()
    above = [line.strip(" ").lstrip("#%" + "".join(marks)) for line in text[:top].split("\n")]
    comments = [Row(number, _split(line, sep)) for number, line in enumerate(above, 1) if line.strip()]
    for mark in filter(text.__contains__, marks):
        text = _without_comments(text, mark, sep, sample, request)
    lines = re.split("\n", text[: text.find("\n", sample[-1].end() + 2**16) + 1 or None])
    padded = re.compile(rf'("[^"]*")(?: +(?={re.escape(sep)}|$))?' if sep != SPACES else "()^")
    reader, line = _reader([padded.sub(r"\1", line) for line in lines], sep, strict=True), 1
    rows: list[Row] = []
    try:
        while len(rows) < SAMPLE and (cells := next(reader, None)) is not None:
            rows += [Row(line, list(map(tidy, cells)))] * any(map(tidy, cells))
            line = reader.line_num + 1
    except csv.Error:
        raise _open_quote(line) from None
    if not rows:
        raise ValueError("The file has only empty cells. Export or download it again.")
    text = text.rstrip("\n") if text.endswith("\n\n") else text
    comments = [row for row in comments if row.line < rows[0].line]
    return Sheet(text, sep, rows, comments)


def _without_attributes(text: str, request: Request) -> str:
    """networkx ends each line with a dictionary. Its weight is kept, and is 1 where only others have one."""
    numeric = set(re.findall(r"'([^']*)': (?:np\.\w+\()?-?[0-9]", text))
    if request.weight is None and numeric - {"weight"}:
        request.warn(
            f"The attributes {sorted(numeric - {'weight'})} were left out. Pass weight= to pick one."
        )
    key = request.weight if request.weight in numeric else "weight"
    value = re.compile(rf"'{re.escape(str(key))}': (?:np\.\w+\()?([^,)}}]+)")
    weighted = value.search(text)
    if weighted and request.weight == key:
        request.weight = 2
    return re.sub(
        r"(?m)([ \t,;])\{((?:'.*)?)\}[^\S\n]*$",
        lambda found: found[1] + [*value.findall(found[2]), "1"][0] if weighted else "",
        text,
    )


def _separator(sample: list[str]) -> str:
    """The one that splits most lines, and then most evenly. Commas inside numbers do not count."""
    bare = [re.sub('"[^"]*"', "_", line) for line in sample]
    widths = {sep: [line.count(sep) + 1 for line in bare if sep in line] for sep in "\t;|,"}
    even = {sep: max(Counter(counts).values(), default=0) for sep, counts in widths.items()}
    found = [sep for sep in widths if 2 * len(widths[sep]) >= len(bare) or all(sep in t for t in bare[-2:])]
    spaced = len({len(line.split()) for line in bare}) == 1
    in_numbers = all(is_number(word) for word in re.split(r"[\s;|]", " ".join(bare[-50:])) if "," in word)
    if in_numbers and "," in found and (len(found) > 1 or (spaced and len(bare[0].split()) > 2)):
        found.remove(",")
    rivals = [sep for sep in found if even[sep] == len(bare)]
    if len(rivals) > 1 and "\t" not in rivals:
        raise ValueError(
            f"Both {rivals[0]!r} and {rivals[1]!r} could separate {quoted(sample[0])}. Pass sep=."
        )
    best = max(found, key=lambda sep: (len(widths[sep]), even[sep]), default=SPACES)
    mixed = best == "\t" and spaced and re.search(r"\S +\S", "\n".join(bare))  # tabs here, and spaces there
    return SPACES if mixed and all(map(is_number, bare[-1].split())) else best


def _without_comments(text: str, mark: str, sep: str, sample: list[re.Match[str]], request: Request) -> str:
    """Blank the comments. A label may start with the mark too, or hold it."""
    sign, between = re.escape(mark), r" \t" if sep == SPACES else re.escape(sep)
    stop = text.find("\n", text.rfind(mark)) + 1 or len(text)  # most files have all marks at the top
    head, model = text[:stop], _split(sample[-1][0].partition(f" {mark} ")[0], sep)
    comment, doubtful = re.compile(rf"(?m)^[ \t]*{sign}.*"), {}
    for found in comment.finditer(head if request.comment is None else ""):
        cells = _split(found[0], sep)
        alike = all(is_number(a) or not a for a, b in zip(cells[1:], model[1:], strict=False) if is_number(b))
        fits = (
            len(cells) == len(model) > 1 and cells[1] and alike and not re.match(rf"{sign}+(\s|$)", cells[0])
        )
        if fits and not names_columns([cells[0].lstrip(mark), *cells[1:]]):
            doubtful[found.start()] = cells
    inner = {cell.strip() for cell in re.findall(rf'[{between}] *"?({sign}[^{between}"\n]+)', head)}
    if not inner & {cells[0] for cells in doubtful.values()}:
        for start, cells in doubtful.items():
            line, top = head.count("\n", 0, start) + 1, sample[0].start()
            node = re.compile(rf'(?m)(^|[{between}]) *"?{re.escape(cells[1])}"? *([{between}]|$)')
            doubt = (
                f"Line {line} could be a comment or a row whose label is {quoted(cells[0])}. Pass comment="
            )
            if start >= top or node.search(text, top) or re.fullmatch("#[A-Z/0]+[!?]|#N/A", cells[0]):
                raise ValueError(f"{doubt}{mark!r} to skip such lines, or comment='' to read them.")
            request.warn(f"{doubt}'' to read it as a row.")
        doubtful = {}
    head = comment.sub(lambda found: found[0] if found.start() in doubtful else "", head)
    remark = re.compile(rf'(?m)(?<! ) +{sign} [^"\n{re.escape(sep.strip())}]*$')
    if not (sep == SPACES or request.comment) and (first := remark.search(head)):
        bare = [_split(remark.sub("", line[0]), sep) for line in sample]
        numeric = all(is_number(cells[-1]) for cells in bare[1:] or bare)
        nodes = {cell for line in sample if not remark.search(line[0]) for cell in _split(line[0], sep)}
        cut = numeric or _split(head[: first.start()].rpartition("\n")[2] or mark, sep)[-1] in nodes
        if not numeric or len(model) < 3:  # the last cell may be a label
            taken, other = ("a remark", "") if cut else ("part of a cell", mark)
            request.warn(f"{quoted(first[0])} was read as {taken}. If it is not, pass comment={other!r}.")
        if not cut:
            return head + text[stop:]
    return remark.sub("", head) + text[stop:]
