"""Rows and columns, which list edges or form a table: text, DataFrames, Parquet and workbooks."""

from __future__ import annotations

import importlib
import io
import re
import warnings
from typing import Any

from ..operator import Operator
from . import edge_list, table
from .columns import find_columns, names_ends
from .disk import decode
from .edges import from_edges
from .labels import tidy
from .layout import find_layout, is_a_table
from .request import Request, parsing
from .sheet import SAMPLE, open_sheet


def read_text(data: bytes, request: Request) -> Operator:
    return _from_text(decode(data, request), request)


def _from_text(text: str, request: Request) -> Operator:
    """The first line of KONECT's files says what their columns mean."""
    konect = re.match(r"%[ \t]*(bip|sym|asym)\b( +(?:positive|multi))?", text)
    if konect and konect[1] == "bip" and not request.given("bipartite", "nodes") and not request.symmetric:
        request.bipartite = True
    if konect and konect[1] == "sym" and not request.given("symmetric") and not request.bipartite:
        request.symmetric, request.undirected = True, bool(konect[2])
    sheet = open_sheet(text, request)
    layout = find_layout(sheet, request)
    if konect and not layout.names and layout.width <= 4:
        layout = layout._replace(names=["source", "target", "weight", "timestamp"][: layout.width])
    return (table if layout.is_table else edge_list).read(sheet, layout, request)


def lists_edges(frame: Any, asked: bool) -> bool:
    """Whether a DataFrame is other than a matrix of numbers, or the caller's arguments are those for edges."""
    names = [str(name) for name in [*frame.index.names, *frame.columns] if name is not None]
    kinds = [dtype.kind for dtype in frame.dtypes]
    if len(frame) == len(kinds) and set(frame.columns) == set(frame.index) and not asked:
        return False
    if asked or not set(kinds) <= set("biufc"):
        return True
    if names_ends(names, frame.index.dtype.kind == "i"):
        whole = sum(c.dtype.kind != "f" or not (c % 1 > 0).any() for _, c in frame.head(SAMPLE).items())
        return whole + len(names) - len(kinds) > 1
    if frame.index.dtype.kind == "i" and kinds[:2] == ["i", "i"] and len(kinds) < 4 <= len(frame):
        advice = "For edges, name two columns source and target; for a matrix, pass its .to_numpy()."
        warnings.warn(
            f"The columns {names} could list edges, but were read as a matrix. {advice}", stacklevel=3
        )
    return False


def from_frame(frame: Any, request: Request) -> Operator:
    """By the rules for the text that `to_csv` would write, except that the labels of edges keep their types."""
    counted = frame.index.names == [None] and frame.index.equals(frame.reset_index(drop=True).index)
    names = [*([] if counted else frame.index.names), *frame.columns]
    names = ["" if name is None else tidy(str(name)) for name in names]
    frame = frame.reset_index(drop=counted, allow_duplicates=True).set_axis(range(len(names)), axis=1)
    head = frame.head(SAMPLE).astype(object)
    body = [[tidy(str(cell)) for cell in row] for row in head.where(head.notna(), "").to_numpy()]
    if is_a_table(names, body, request):
        vars(request).update(format="table", header=True, sep=",", comment="", decimal=".")
        return _from_text(frame.to_csv(header=names, index=False, lineterminator="\n"), request)
    columns = find_columns(names, body, len(names), request)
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
    from pandas import read_excel

    _library("openpyxl", "an Excel workbook")
    with parsing("workbook"):
        sheets = read_excel(io.BytesIO(data), None, header=None, dtype=object, na_filter=False)
    sheet = request.pick({name: cells for name, cells in sheets.items() if cells.shape[1] > 1}, "sheet")
    text = sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n", na_rep="#N/A")
    request.sep = "\t"
    return _from_text(text, request)
