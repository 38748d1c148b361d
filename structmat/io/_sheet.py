"""From text to rows of cells: the separator, comments and quoting. Python's `csv` does the splitting."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._labels import tidy
from ._numbers import is_number
from ._request import Request
from ._text import quoted

SPACES = " "  # as a separator: any run of spaces and tabs
_SEPARATORS = "\t;|,"
_SAMPLE = 200
_PIECE = 1 << 20


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class Sheet:
    """Text in which comments and skipped lines are blank, so that lines keep their numbers."""

    text: str
    sep: str
    comments: list[Row]  # those above the first row, one of which may name the columns
    columns: list[int] | None = None  # the cells to take from each row, where that is not all in order
    width: int = 0  # the number of cells from which `columns` are taken

    def records(self, start: int = 1) -> Iterator[tuple[int, list[str]]]:
        """The rows from line `start` on that hold anything, with their cells still padded."""
        reader = _reader(itertools.islice(_lines_of(self.text), start - 1, None), self.sep, strict=True)
        line = start
        try:
            for cells in reader:
                following = start + reader.line_num
                if following - line > 1 and any(self.sep in cell for cell in cells if "\n" in cell):
                    raise csv.Error("it runs on over further rows")
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    yield line, cells if self.columns is None else self._picked(line, cells, self.columns)
                line = following
        except csv.Error as error:
            raise ValueError(
                f"Line {line} has a quote that does not close where its cell ends, or too long a cell ({error}). "
                f"Correct it, or pass sep= if the separator is not {self.sep!r}."
            ) from None

    def _picked(self, line: int, cells: list[str], columns: list[int]) -> list[str]:
        if len(cells) < self.width or "".join(cells[self.width :]).strip():
            raise self.misfit(line, cells, self.width)
        return [cells[column] for column in columns]

    def sample(self, start: int = 1) -> list[Row]:
        """The first rows from line `start` on, tidy."""
        return [
            Row(line, list(map(tidy, cells)))
            for line, cells in itertools.islice(self.records(start), _SAMPLE)
        ]

    def misfit(self, line: int, cells: list[str], width: int) -> ValueError:
        return ValueError(
            f"Line {line} has {len(cells)} cells where {width} are expected: {quoted(cells)}. Correct it, pass "
            f"skip_rows=[{line}] to leave it out, or pass sep= if the separator is not {self.sep!r}."
        )


def _lines_of(text: str) -> Iterator[str]:
    """The lines without their ends, a piece of the text at a time."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + _PIECE)
        stop = len(text) if stop < 0 else stop
        yield from text[start:stop].split("\n")
        start = stop + 1


def _reader(lines: Iterable[str], sep: str, strict: bool) -> Any:
    if sep == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader((line + "\n" for line in lines), delimiter=sep, skipinitialspace=True, strict=strict)


def _split(line: str, sep: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(_reader([line], sep, strict=False))]
    except csv.Error:
        return [line]


def open_sheet(text: str, request: Request) -> Sheet:
    text = "\n" + _without_skipped(text, request) + "\n"  # so that every line follows a line end
    if "```" in text:
        text = re.sub(r"\n```\w*[ \t]*(?=\n)", "\n", text)
    sep = request.sep
    if declared := re.match(r'\n+"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):  # Excel's hint
        sep, text = sep or declared[1], "\n" * declared[0].count("\n") + text[declared.end() :]
    marks = ("#", "%") if request.comment is None else (request.comment,) if request.comment else ()
    filled = (line for line in _lines_of(text) if line.strip() and not line.lstrip().startswith(marks))
    sample = list(itertools.islice(filled, _SAMPLE))
    if not sample:
        raise ValueError(
            "The file has only comments and skipped lines. If its labels start with # or %, pass comment=''."
        )
    if re.search(r"[ \t,;]\{(?:'.*)?\}\s*$", sample[0]):
        text, sample = _without_attributes(text), _without_attributes("\n".join(sample)).split("\n")
    sep = sep or _separator(sample)
    padding = rf"[ ]+(?=[{re.escape(sep)}\n])"
    if sep != SPACES and '" ' in text and re.search('"' + padding, text):
        text = re.sub(rf'("[^"\n]*")(?:{padding})?', r"\1", text)
    comments: list[Row] = []
    for mark in marks:
        if mark in text:
            text = _without_comments(text, mark, sep, sample, request, comments)
    return Sheet(text[1:], sep, sorted(comments))


def _without_skipped(text: str, request: Request) -> str:
    skip = request.skip_rows
    if not skip:
        return text
    last = skip if isinstance(skip, int) else max(skip)
    numbers = range(1, skip + 1) if isinstance(skip, int) else skip
    lines = text.split("\n", min(last, len(text)))
    return "\n".join("" if number in numbers else line for number, line in enumerate(lines, 1))


def _without_attributes(text: str) -> str:
    """networkx ends each line with a dictionary. Its weight is kept, and is 1 where only others have one."""
    weighted = "'weight':" in text

    def weight(found: re.Match[str]) -> str:
        value = re.search(r"'weight': (?:np\.\w+\()?([^,)}]+)", found[2])
        return found[1] + (value[1] if value else "1") if weighted else ""

    return re.sub(r"(?m)([ \t,;])\{((?:'.*)?)\} *$", weight, text)


def _separator(sample: list[str]) -> str:
    bare = [re.sub('"[^"]*"', "_", line) for line in sample]
    widths = {sep: [len(_split(line, sep)) for line in bare] for sep in _SEPARATORS + SPACES}

    def agreement(sep: str) -> int:
        return max(Counter(width for width in widths[sep] if width > 1).values(), default=0)

    def splits(sep: str) -> int:
        return sum(width > 1 for width in widths[sep])

    found = [sep for sep in _SEPARATORS if 2 * splits(sep) >= len(sample) or min(widths[sep][-2:]) > 1]
    words = (word for line in bare[-50:] for word in re.split(r"[ \t;|]", line))
    decimal_commas = all(is_number(word) for word in words if "," in word)
    regular = agreement(SPACES) == len(sample)
    if decimal_commas and "," in found and (len(found) > 1 or (regular and widths[SPACES][0] > 2)):
        found.remove(",")
    if not found:
        return SPACES
    best = max(found, key=lambda sep: (splits(sep), agreement(sep)))
    rivals = [sep for sep in found if agreement(sep) == len(sample)]
    if len(rivals) > 1 and "\t" not in rivals:
        raise ValueError(
            f"Both {rivals[0]!r} and {rivals[1]!r} could separate the cells, from the first line on: "
            f"{quoted(sample[0])}. Pass sep=."
        )
    if best == "\t" and regular:  # numbers, with tabs here and spaces there
        cells = [cell for line in sample for cell in _split(line, best)]
        if any(" " in cell for cell in cells) and all(map(is_number, sample[-1].split())):
            return SPACES
    return best


def _without_comments(
    text: str, mark: str, sep: str, sample: list[str], request: Request, comments: list[Row]
) -> str:
    """Blank the comments, and add the leading ones to `comments`. A label may start with the mark too."""
    comment = re.compile(rf"\n[ \t]*({re.escape(mark)}.*)")
    model, top = _split(sample[-1], sep), max(text.find("\n" + sample[0] + "\n"), 0)
    doubtful = []
    line, place = 0, 0
    for found in comment.finditer(text):
        line, place = line + text.count("\n", place, found.end()), found.end()
        cells = _split(found[1], sep)
        if found.start() < top:
            comments.append(Row(line, _split(found[1].lstrip(mark + " "), sep)))
        if request.comment is None and _could_be_a_row(cells, model, mark):
            doubtful.append((found.start(), Row(line, cells)))
    if doubtful:
        between = r" \t" if sep == SPACES else re.escape(sep)
        inner = re.findall(rf'[{between}] *"?({mark}[^{between}"\n]+)', text)
        if {cell.strip() for cell in inner} & {row.cells[0] for _, row in doubtful}:
            labelled = {start for start, _ in doubtful}
            comments.clear()
            return comment.sub(lambda found: found[0] if found.start() in labelled else "\n", text)
        for start, (line, cells) in doubtful:
            recurs = re.search(rf'[{between}\n] *"?{re.escape(cells[1])}"? *[{between}\n]', text[top:])
            if start >= top or recurs or re.fullmatch("#[A-Z/0]+[!?]|#N/A", cells[0]):
                raise ValueError(
                    f"Line {line} could be a comment or a row whose label is {quoted(cells[0])}. Pass "
                    f"comment={mark!r} to skip such lines, or comment='' to read them."
                )
        request.warnings.append(
            f"Line {doubtful[0][1].line} was skipped as a comment. If it is a row, pass comment=''."
        )
    text = comment.sub("\n", text)
    if mark in text:  # a remark after a row's last cell
        after = "" if sep == SPACES or request.comment else "(?<=[0-9])"
        text = re.sub(rf'{after}(?<! ) +{re.escape(mark)} [^"\n{re.escape(sep.strip())}]*(?=\n)', "", text)
    return text


def _could_be_a_row(cells: list[str], model: list[str], mark: str) -> bool:
    if len(cells) != len(model) or len(cells) < 2 or not cells[1] or re.match(rf"{mark}+(\s|$)", cells[0]):
        return False
    return all(
        not cell or is_number(cell)
        for cell, like in zip(cells[1:], model[1:], strict=True)
        if is_number(like)
    )
