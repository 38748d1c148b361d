"""DataFrames, Parquet and workbooks, which list edges or form a table by the rules for text."""

from __future__ import annotations

import importlib
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..operator import Operator
from .arrays import could_be_edges
from .cells import tidy
from .columns import find_columns, names_columns, names_ends
from .edges import from_edges
from .request import Request, parsing, quoted
from .sheet import SAMPLE, Row
from .table import is_table
from .text import from_text


def _is_square(frame: Any) -> bool:
    return len(frame) == frame.shape[1] and set(frame.columns) == set(frame.index)


def filled(frame: Any) -> Any:
    """The cells as an array, with zero for a missing one, as `pivot` leaves them."""
    cells = np.where(frame.isna(), False, frame.to_numpy())
    return np.array(cells.tolist()).reshape(frame.shape) if cells.dtype == object else cells


def _kind(column: Any) -> str:
    """NumPy's letter for its values. Booleans with gaps are held as objects."""
    from pandas.api.types import infer_dtype

    is_boolean = column.dtype == object and infer_dtype(column.dropna()) in ("boolean", "empty")
    return "b" if is_boolean else str(column.dtype.kind)


def is_plain_matrix(frame: Any, said: bool) -> bool:
    """Whether a DataFrame is a matrix of numbers, which needs none of the rules. The caller may have `said` so."""
    names = [str(name) for name in [*frame.index.names, *frame.columns] if name is not None]
    kinds, numbered = [_kind(column) for _, column in frame.items()], frame.index.dtype.kind == "i"
    numeric, ids = set(kinds) <= set("biufc"), set(kinds[:2]) <= set("iu")
    if said or _is_square(frame) or not numeric:
        return numeric or _is_square(frame)
    if names_ends(names, numbered):
        whole = sum(c.dtype.kind != "f" or not (c % 1 > 0).any() for _, c in frame.head(SAMPLE).items())
        return whole + len(names) - len(kinds) < 2
    if numbered and ((ids and names_columns(names)) or could_be_edges(filled(frame), ids)):
        raise ValueError(
            f"{quoted(names)} could head edges or a matrix. Pass format='edges' or format='table'."
        )
    return True


def from_frame(frame: Any, request: Request) -> Operator:
    """By the rules for the text that `to_csv` would write, except that the labels of edges keep their types."""
    unnamed = frame.index.names == [None]
    if _is_square(frame) and not request.given("format", "source", "target", "weight"):
        request.format = "table"
    counted = unnamed and frame.index.equals(frame.reset_index(drop=True).index) and not _is_square(frame)
    names = [*([] if counted else frame.index.names), *frame.columns]
    names = ["" if name is None else tidy(str(name)) for name in names]
    frame = frame.reset_index(drop=counted, allow_duplicates=True)
    head = frame.head(SAMPLE).astype(object)
    body = [[tidy(str(cell)) for cell in row] for row in head.where(head.notna(), "").to_numpy()]
    if is_table(names, body, request):
        vars(request).update(format="table", header=True, sep=",", comment="", decimal=request.decimal or ".")
        return from_text(frame.to_csv(header=names, index=False, lineterminator="\n"), request)
    start = int(unnamed and not counted and len(names) > 2)  # the index is none of the numbered columns
    columns = find_columns(names[start:], [row[start:] for row in body], len(names) - start, request)
    frame = frame.set_axis(range(-start, len(names) - start), axis=1)
    return from_edges(frame, columns, "row {} (counting from 0)".format, request, None)


def _library(name: str, kind: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise ImportError(f"Reading {kind} needs {package}. Run `pip install {package}`.") from None


def read_parquet(data: bytes, request: Request) -> Operator:
    parquet = _library("pyarrow.parquet", "a Parquet file")
    with parsing("Parquet file"):
        about = parquet.read_metadata(io.BytesIO(data))
    unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    request.allow(max(unpacked, 8 * about.num_rows * about.num_columns), f"The {about.num_rows} rows")
    with parsing("Parquet file"):
        frame = parquet.ParquetFile(io.BytesIO(data)).read().to_pandas()
    return from_frame(frame, request)


def read_xlsx(data: bytes, request: Request) -> Operator:
    """A sheet is read as the text that it would be saved as, with its rows as lines."""
    sheets, size = defaultdict(list), 0
    for name, row in _rows_of(_library("openpyxl", "an Excel workbook"), data):
        cells = ["" if cell is None else '"' + str(cell).replace('"', '""') + '"' for cell in row]
        request.allow(size := size + 8 + 8 * len(cells) + sum(map(len, cells)), "The workbook's cells")
        sheets[name].append(Row(0, cells))
    rows = request.pick(
        {name: rows for name, rows in sheets.items() if any(r.length > 1 for r in rows)}, "sheet"
    )
    width, request.sep = max(row.length for row in rows), "\t"
    request.allow(8 * width * sum(any(row.cells) for row in rows), "The sheet's cells")
    lines = ["\t".join((cells + [""] * width)[:width]) if any(cells) else "" for _, cells in rows]
    return from_text("\n".join(lines), request)


def _rows_of(openpyxl: Any, data: bytes) -> Iterator[tuple[str, Any]]:
    with parsing("workbook"):
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # or each row is as long as the file claims
            yield from ((sheet.title, row) for row in sheet.values)
