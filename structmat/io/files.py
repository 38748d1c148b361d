"""`read` and `write`: which format a file has, and what is common to all of them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from .._util.checks import as_choice
from .._util.modes import outside_graphs
from ..operator import Operator
from . import arrays, disk, frames, graphs, matrix_market, native, text, write_csv
from .convert import require_dtype
from .request import Request

_SUFFIXES = {".mtx": "mtx", ".mm": "mtx", ".npz": "npz", ".safetensors": "safetensors"}
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t", ".edges": "\t", ".edgelist": "\t"}
_NODES = "symmetric bipartite nodes sources targets"
_GRAPH = f"{_NODES} unknown weight missing decimal encoding"
_COLUMNS = f"{_NODES} unknown weight missing decimal source target index"
_TEXT = f"{_COLUMNS} header comment skip_rows"
# For each format: how its files start, its reader, and the arguments that apply.
_FORMATS: dict[str, tuple[bytes | None, Callable[[bytes, Request], Operator], str]] = {
    "mtx": (None, matrix_market.read, f"{_NODES} encoding"),
    "safetensors": (rb'(?s).{4}\0{4}\{"', native.read, ""),
    "npz": (rb"PK(\x03\x04|\x05\x06)", arrays.read_npz, _NODES),
    "npy": (rb"\x93NUMPY", arrays.read_npy, _NODES),
    "mat": (rb"MATLAB 5", arrays.read_mat, f"{_NODES} key"),
    "parquet": (rb"PAR1\x15", frames.read_parquet, _COLUMNS),
    "xlsx": (None, frames.read_xlsx, f"{_TEXT} key"),
    "graphml": (rb"(?s)[^<]{0,9}(<[?!].*)?<graphml", graphs.read_graphml, _GRAPH),
    "gml": (rb"(?i)\s*(?>(creator|version|#).*\s+)*+graph\s*\[\s", graphs.read_gml, _GRAPH),
    "adjlist": (None, graphs.read_adjlist, f"{_NODES} unknown sep skip_rows encoding"),
    "gmt": (None, graphs.read_gmt, "bipartite sources targets unknown encoding"),
    "text": (None, text.read, f"{_TEXT} sep encoding"),
}
# How files that we do not read begin, or their suffix; what they are; and the way in.
_LOAD = "Load it with its own library, and pass the matrix or graph to sm.as_operator."
_FOREIGN = (
    (rb"\x80[\x02-\x05]", "a pickle, which is never loaded", "Save the matrix with sm.write."),
    (rb"\x89HDF|MATLAB 7", "HDF5 or MATLAB 7.3", _LOAD),
    (rb"\xd0\xcf\x11\xe0|ARROW1", "an old Excel workbook (.xls) or a Feather file", "Save it as CSV."),
    (rb"(?s).{257}ustar", "a tar archive", "Unpack it."),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "Download the raw file."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file with git lfs pull."),
    (rb"(?>c\b.*\n|\s)*+p +[a-z]+ +\d+ +\d+\s", "a DIMACS graph", _LOAD),
    (rb"\d+, \d+, \d+ *\r?\n0( \d+)+\s*(\n|\Z)", "a pruned layer's .smtx", _LOAD),
    (rb"(.*\n){2}[RCPrcp][SUHZRsuhzr][AEae] +\d+ +\d+ +\d+", "a Harwell-Boeing matrix", _LOAD),
    (rb'(?i)\s*(<\?xml|<gexf|\{\s*"|\[\s*[\[{])', "XML, GEXF or JSON", _LOAD),
    (rb"(?i)(?>%.*\n|\s)*+(\*vertices|\*network|dl\s+n\s*=)", "Pajek or UCINET", _LOAD),
    (rb"(?i)\s*(strict )?(di)?graph\b.*\{\s", "DOT", _LOAD),
)


@outside_graphs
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
    index: bool | None = None,
    key: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    comment: str | None = None,
    encoding: str | None = None,
    skip_rows: int | Collection[int] | None = None,
    missing: str | Collection[str] | None = None,
    max_bytes: int = 2**31,
) -> Operator:
    r"""Read an edge list, an adjacency table, or a matrix or graph file.

    An edge u → v is `W[v, u]`, and a matrix is taken as it is. What is left as `None` is worked out from the
    file.

    Args:
        path: the file, which may be compressed with gzip, bzip2 or xz.
        format: `"edges"`, `"table"`, `"mtx"`, `"npz"`, `"npy"`, `"mat"`, `"parquet"`, `"xlsx"`, `"graphml"`,
            `"gml"`, `"adjlist"`, `"gmt"` or `"safetensors"`.
        dtype: θ's dtype; by default the one that the file records, or else double precision.
        symmetric: tie both directions; by default only where the file says so.
        bipartite: whether sources (columns) and targets (rows) are separate sets of nodes.
        nodes: the node names in order; by default sorted if all are integers, else as they first appear.
        sources: the column names of a bipartite graph, in order.
        targets: the row names of a bipartite graph, in order.
        unknown: `"error"` or `"drop"`, for a node that is not among the names given.
        source: the edge list's column of sources, by name or by number from 0.
        target: its column of targets.
        weight: its column of weights, or `False` to give every edge weight 1.
        header: whether the first row names the columns.
        index: whether the first column labels or numbers the rows.
        key: the sheet of a workbook, or the variable of a MATLAB file.
        sep: the character between cells; `" "` stands for any run of spaces and tabs.
        decimal: the decimal mark, `"."` or `","`.
        comment: what starts a comment line, or `""` for no comments; by default `#` and `%`.
        encoding: the text encoding, where it is not UTF-8, UTF-16 or UTF-32.
        skip_rows: how many lines to skip at the top, or a list of line numbers from 1.
        missing: cells such as `"NA"` that mean no entry, as a weight or among integer labels.
        max_bytes: the most that the file may hold, unpack to, or announce.

    Returns:
        An operator on the CPU, with labels if the file names its nodes.

    Raises:
        ValueError: if the file could be read in two ways, which names the argument that settles it; or if it is
            damaged, of another format, or larger than `max_bytes`.
        OSError: if it cannot be opened.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "roads.csv")
        ...     _ = path.write_text("from;to;km\nOslo;Bergen;463,5\n")
        ...     W = sm.read(path)
        >>> W.pattern.row_labels, W.to_dense().tolist()
        (('Oslo', 'Bergen'), [[0.0, 0.0], [463.5, 0.0]])
    """
    arguments: dict[str, Any] = dict(locals())
    del arguments["path"], arguments["dtype"]
    file, request = disk.as_path(path), Request(**arguments)
    as_choice(format, "format", (None, "edges", "table", *list(_FORMATS)[:-1]))
    require_dtype(dtype)
    try:
        data = disk.load(file, request)
        kind = _format_of(data, disk.suffix_of(file), request)
        _, reader, applying = _FORMATS[kind]
        request.refuse(f"a {kind} file", *sorted({*arguments} - {"format", "max_bytes", *applying.split()}))
        request.format = None if format in ("parquet", "xlsx") else format  # still edges or a table
        W = _cast(reader(data, request), dtype)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    for message in request.warnings:
        warnings.warn(f"{file}: {message}", stacklevel=2)
    return W


def _format_of(data: bytes, suffix: str, request: Request) -> str:
    """By content first, since files get renamed. An edge list or a table is text, Parquet or a workbook."""
    if not data:
        raise ValueError("The file is empty. Export or download it again.")
    head = data[: 2**14]
    kind = next((kind for kind, (start, *_) in _FORMATS.items() if start and re.match(start, head)), None)
    if kind == "npz" and "xl/workbook.xml" in arrays.open_archive(data, request).namelist():
        kind = "xlsx"
    if request.format in ("edges", "table"):
        return kind if kind in ("parquet", "xlsx") else "text"
    if re.match(matrix_market.BANNER, head.replace(b"\0", b"").decode("ascii", "ignore"), re.IGNORECASE):
        kind = "mtx"
    if found := request.format or kind:
        return found
    for start, name, advice in _FOREIGN:
        if re.match(start, head):
            raise ValueError(f"The file is {name}, not one of the formats that sm.read takes. {advice}")
    sizes = re.match(rb"(?>%.*\n)*+ *(\d{1,18}) +\d+.*\n", head) if suffix in (".graph", ".metis") else None
    if sizes and -1 <= data.count(b"\n", sizes.end()) - int(sizes[1]) <= 1:
        raise ValueError(f"The file looks like a METIS graph. {_LOAD} For an edge list, pass format='edges'.")
    if suffix in (".adjlist", ".gmt", ".gml", ".graphml") or (suffix == ".mat" and b"\0" in head):
        return suffix[1:]
    return _SUFFIXES.get(suffix, "text")


def _cast(W: Operator, dtype: torch.dtype | None) -> Operator:
    if dtype is None:
        return W
    if W.dtype.is_complex and not dtype.is_complex:
        raise ValueError(f"The values are complex, but dtype is {dtype}. Pass a complex dtype, or none.")
    theta = W.theta.to(dtype)
    overflow = theta.isinf() & ~W.theta.isinf()
    if overflow.any():
        raise ValueError(f"The value {W.theta[overflow][0]} is too large for {dtype}. Pass a wider dtype.")
    return Operator(W.pattern, theta)


@outside_graphs
def write(path: str | os.PathLike[str], W: Operator, *, format: str | None = None) -> None:
    """Save an operator in the format that the suffix names. A failure leaves an existing file as it was.

    Only `.safetensors` keeps everything: tying, labels, grid geometry, θ's dtype and its batch axes.

    Args:
        path: ends in `.safetensors`, `.mtx`, `.npz`, or `.csv`, `.tsv` or `.txt` for an edge list; a further
            `.gz`, `.bz2` or `.xz` compresses it.
        W: the operator.
        format: as for `read`, in place of the suffix; `"table"` writes an adjacency table.

    Raises:
        ValueError: if the suffix is unknown, or the format cannot hold W's batch axes, values or labels.
        OSError: if the file cannot be written.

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
    as_choice(format, "format", (None, "edges", "table", "mtx", "npz", "safetensors"))
    file = disk.as_path(path)
    suffix = disk.suffix_of(file)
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
    with disk.replacing(file) as stream:
        if format in ("edges", "table"):
            write_csv.write(stream, W, _SEPARATORS.get(suffix, ","), format == "table")
        else:
            writers = {"mtx": matrix_market.write, "npz": arrays.write_npz, "safetensors": native.write}
            writers[format](stream, W)
