"""`read` and `write`: which format a file has, and what is common to all of them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from .._util.checks import as_choice
from ..operator import DTYPES, Operator
from . import _disk, _edge_list, _matrix_market, _native, _npz, _table, _write_csv
from ._layout import find_layout
from ._request import Request
from ._sheet import open_sheet
from ._text import decode, evident_encoding

_FORMATS = (None, "edges", "table", "mtx", "npz", "safetensors")
_SUFFIXES = {".mtx": "mtx", ".mm": "mtx", ".npz": "npz", ".safetensors": "safetensors"}
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t", ".edges": "\t", ".edgelist": "\t"}
_TEXT_ARGUMENTS = (
    "source",
    "target",
    "weight",
    "header",
    "sep",
    "decimal",
    "comment",
    "skip_rows",
    "missing",
)
# How files that we do not read begin, what they are, and the way in.
_FOREIGN = (
    (rb"\x93NUMPY", "a NumPy array", "Load it with numpy.load and pass it to sm.as_operator."),
    (rb"\x80[\x02-\x05]", "a pickle, which is never loaded", "Save the matrix with sm.write."),
    (rb"\x89HDF|MATLAB \d", "an HDF5 or MATLAB file", "Load the matrix and pass it to sm.as_operator."),
    (rb"\xd0\xcf\x11\xe0|PAR1\x15", "a workbook or a Parquet file", "Save it as CSV."),
    (rb"(?s).{257}ustar", "a tar archive", "Unpack it."),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "Download the raw file."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file with git lfs pull."),
    (
        rb'(?i)\s*(<\?xml|<graphml|<gexf|\{\s*"|\[\s*[\[{]|\*vertices|\*network|(creator.*\s+)?graph\s*\[|(di)?graph\b.*\{\s)',
        "XML, JSON, GML, DOT or Pajek",
        "Read it with networkx and pass the graph to sm.as_operator.",
    ),
)


def read(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    dtype: torch.dtype | None = None,
    symmetric: bool | None = None,
    bipartite: bool | None = None,
    nodes: Sequence[Hashable] | None = None,
    sources: Sequence[Hashable] | None = None,
    targets: Sequence[Hashable] | None = None,
    unknown: str = "error",
    source: str | int | None = None,
    target: str | int | None = None,
    weight: str | int | None = None,
    header: bool | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    comment: str | None = None,
    encoding: str | None = None,
    skip_rows: int | Collection[int] | None = None,
    missing: str | Collection[str] | None = None,
    max_bytes: int = 2**31,
) -> Operator:
    """The operator in a Matrix Market, SciPy `.npz`, edge list, adjacency table or `.safetensors` file.

    An edge u → v is `W[v, u]`, and a matrix is taken as it is. What is left as `None` is worked out from the
    file; where that is in doubt, a `ValueError` names the line and the argument that settles it.

    Args:
        path: the file, which may be compressed with gzip, bzip2 or xz.
        format: `"edges"`, `"table"`, `"mtx"`, `"npz"` or `"safetensors"`.
        dtype: θ's dtype; by default the one that the file records, or else double precision.
        symmetric: tie both directions; by default only where a Matrix Market file says so.
        bipartite: whether sources (columns) and targets (rows) are separate sets of nodes.
        nodes: the node names in order; by default sorted if all are integers, else as they first appear.
        sources: the column names of a bipartite graph, in order.
        targets: the row names of a bipartite graph, in order.
        unknown: `"error"` or `"drop"`, for a node that is not among the names given.
        source: the edge list's column of sources, by name or by number from 0.
        target: its column of targets.
        weight: its column of weights, or `False` to give every edge weight 1.
        header: whether the first row names the columns.
        sep: the character between cells; `" "` stands for any run of spaces and tabs.
        decimal: the decimal mark, `"."` or `","`.
        comment: what starts a comment line, or `""` for no comments; by default `#` and `%`.
        encoding: the text encoding.
        skip_rows: how many lines to skip at the top, or a list of line numbers from 1.
        missing: weights such as `"NA"` that mean no entry.
        max_bytes: the most that the file may hold, unpack to, or announce.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "roads.csv")
        ...     _ = path.write_text("from;to;km\\nOslo;Bergen;463,5\\n")
        ...     W = sm.read(path)
        >>> W.pattern.row_labels, W.to_dense().tolist()
        (('Oslo', 'Bergen'), [[0.0, 0.0], [463.5, 0.0]])
    """
    arguments: dict[str, Any] = dict(locals())
    del arguments["path"], arguments["dtype"]
    file, request = _disk.as_path(path), Request(**arguments)
    as_choice(format, "format", _FORMATS)
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype must be a floating-point or complex torch dtype, but is {dtype!r}. Pass one.")
    try:
        data = _disk.load(file, request)
        W = _cast(_parse(data, format or _format_of(data, _disk.suffix_of(file)), request), dtype)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    for message in request.warnings:
        warnings.warn(f"{file}: {message}", stacklevel=2)
    return W


def _format_of(data: bytes, suffix: str) -> str | None:
    """By content first, since files get renamed. `None` is an edge list or a table."""
    if not data:
        raise ValueError("The file is empty. Export or download it again.")
    head = data[:1024]
    if re.match(
        _matrix_market.BANNER, head.decode(evident_encoding(head) or "utf-8", "ignore").lstrip("\ufeff"), re.I
    ):
        return "mtx"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "npz"
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    for start, kind, advice in _FOREIGN:
        if re.match(start, head):
            raise ValueError(f"The file is {kind}, not one of the formats that sm.read takes. {advice}")
    return _SUFFIXES.get(suffix)


def _parse(data: bytes, format: str | None, request: Request) -> Operator:
    if format == "safetensors":
        graph_arguments = ("symmetric", "nodes", "sources", "targets", "bipartite", "unknown")
        request.refuse("a .safetensors file", *graph_arguments, "encoding", *_TEXT_ARGUMENTS)
        return _native.read(data, request)
    if format == "npz":
        request.refuse("a .npz file", "unknown", "encoding", *_TEXT_ARGUMENTS)
        return _table.with_given_labels(_npz.read(data, request), request)
    if format == "mtx":
        request.refuse("a Matrix Market file", "unknown", *_TEXT_ARGUMENTS)
        return _table.with_given_labels(_matrix_market.read(data, request), request)
    sheet = open_sheet(decode(data, request), request)
    layout = find_layout(sheet, request)
    return (_table if layout.is_table else _edge_list).read(sheet, layout, request)


def _cast(W: Operator, dtype: torch.dtype | None) -> Operator:
    if dtype is None:
        return W
    if W.dtype.is_complex and not dtype.is_complex:
        raise ValueError(f"The values are complex, but dtype is {dtype}. Pass a complex dtype, or none.")
    theta = W.theta.to(dtype)
    overflow = theta.isinf() & ~W.theta.isinf()
    if overflow.any():
        raise ValueError(
            f"The value {W.theta[overflow][0].item()} is too large for {dtype}. Pass a wider dtype."
        )
    return Operator(W.pattern, theta)


def write(path: str | os.PathLike[str], W: Operator, *, format: str | None = None) -> None:
    """Save an operator in the format that the suffix names. A failure leaves an existing file as it was.

    Only `.safetensors` keeps everything: tying, labels, grid geometry, θ's dtype and its batch axes.

    Args:
        path: ends in `.safetensors`, `.mtx`, `.npz`, or `.csv`, `.tsv` or `.txt` for an edge list; a further
            `.gz`, `.bz2` or `.xz` compresses it.
        W: the operator.
        format: as for `read`, in place of the suffix; `"table"` writes an adjacency table.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "path.csv")
        ...     sm.write(path, sm.Operator(sm.graph([("a", "b")]), torch.tensor([2.5])))
        ...     path.read_text().split()
        ['source,target,weight', 'a,b,2.5']
    """
    if not isinstance(W, Operator):
        raise TypeError(
            f"W must be an Operator, but is a {type(W).__name__}. Call sm.write(path, W) with "
            "sm.Operator(pattern, theta), layer.operator() or sm.as_operator(matrix)."
        )
    as_choice(format, "format", _FORMATS)
    file = _disk.as_path(path)
    suffix = _disk.suffix_of(file)
    format = format or _SUFFIXES.get(suffix) or ("edges" if suffix in _SEPARATORS else None)
    if format is None:
        raise ValueError(
            f"The suffix must be one of {', '.join([*_SUFFIXES, *_SEPARATORS])}, but the file is {file.name!r}. "
            "Rename it, or pass format=."
        )
    if W.device.type == "meta":
        raise ValueError("theta is on the meta device and has no values. Write an operator that has them.")
    if format != "safetensors" and len(W.shape) > 2:
        raise ValueError(
            f"This format holds one matrix, but W is a batch of shape {tuple(W.shape)}. Write .safetensors, or "
            "one file for each sm.Operator(W.pattern, W.theta[i])."
        )
    with _disk.replacing(file) as stream:
        if format in ("edges", "table"):
            _write_csv.write(stream, W, _SEPARATORS.get(suffix, ","), format == "table")
        else:
            {"mtx": _matrix_market, "npz": _npz, "safetensors": _native}[format].write(stream, W)
