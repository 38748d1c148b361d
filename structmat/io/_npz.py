"""The archives of `scipy.sparse.save_npz`.

`load_npz` believes the sizes in an archive and hands unchecked indices to compiled code, so the arrays are
unpacked and checked here.
"""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
import zlib
from typing import IO

import numpy as np

from .._util.arrays import Array, ragged_range
from .._util.checks import as_integers, as_shape, check_range
from ..operator import Operator
from ._entries import Listing, matrix_operator, without_repeats
from ._request import Request

_PARTS = ("format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError, UnicodeError)


def read(data: bytes, request: Request) -> Operator:
    arrays = _unpack(data, request)
    try:
        shape = as_shape(as_integers(arrays["shape"], "shape").tolist())
        request.allow_shape(shape)
        rows, cols, values = _coordinates(arrays, shape)
        if not rows.shape == cols.shape == values.shape:
            raise TypeError(f"it has {rows.size} rows, {cols.size} columns and {values.size} values.")
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"The SciPy matrix lacks a part or has a wrong one: {error} Save it again."
        ) from None
    check_range(rows, "The matrix's rows", shape[0])
    check_range(cols, "The matrix's columns", shape[1])
    if values.dtype.kind not in "biufc":
        raise ValueError(f"The matrix's values must be numbers, but are {values.dtype}. Save it again.")
    recorded = values.dtype.char in "efdFD"
    dtype = values.dtype.char if recorded else "D" if values.dtype.kind == "c" else "d"
    listing = Listing(shape, rows, cols, values.astype(dtype), lambda i: f"entry ({rows[i]}, {cols[i]})")
    return matrix_operator(without_repeats(listing, request), request.symmetric)


def _unpack(data: bytes, request: Request) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if not {"format", "shape", "data"} <= members.keys():
                raise ValueError(
                    f"This archive is not a SciPy sparse matrix, which has 'format', 'shape' and 'data'; it holds "
                    f"{list(members)[:12]}. Open it with numpy.load and pass a matrix to sm.as_operator; save a "
                    "spreadsheet as CSV; unpack a zipped file."
                )
            wanted = {name: members[name] for name in _PARTS if name in members}
            request.allow(sum(info.file_size for info in wanted.values()), "The unpacked archive")
            arrays = {}
            for name, info in wanted.items():
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile(f"{name} has a compression that NumPy does not use")
                with archive.open(info) as member:
                    arrays[name] = _array(member.read(info.file_size + 1), name, request)
            return arrays
    except _DAMAGE as error:
        raise ValueError(f"The archive is damaged or cut short ({error}). Get the file again.") from None


def _array(content: bytes, name: str, request: Request) -> Array:
    stream, npy = io.BytesIO(content), np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise zipfile.BadZipFile(f"{name} is no NumPy array") from None
    if dtype.hasobject:
        raise ValueError(
            f"The array {name!r} holds pickled objects, which are never loaded. Save a numeric matrix with "
            "scipy.sparse.save_npz."
        )
    size = math.prod(shape) * dtype.itemsize
    request.allow(size, f"The array {name!r} of shape {shape}")
    if size != len(content) - stream.tell() or min(shape, default=0) < 0 or not dtype.itemsize:
        raise zipfile.BadZipFile(f"{name} does not have the {size} bytes that it announces")
    return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")


def _coordinates(arrays: dict[str, Array], shape: tuple[int, int]) -> tuple[Array, Array, Array]:
    layout, values = arrays["format"].tolist(), arrays["data"]
    layout = layout.decode("latin-1") if isinstance(layout, bytes) else layout
    if layout not in ("csr", "csc", "coo", "bsr", "dia"):
        raise TypeError(f"its format is {layout!r:.40}, not csr, csc, coo, bsr or dia.")
    if values.ndim != {"bsr": 3, "dia": 2}.get(layout, 1):
        raise TypeError(f"data has shape {values.shape}, which does not fit the format {layout}.")
    if layout == "coo":
        ends = arrays["coords"] if "coords" in arrays else (arrays["row"], arrays["col"])
        if len(ends) != 2:
            raise TypeError(f"coords has {len(ends)} axes, not 2.")
        return as_integers(ends[0], "row"), as_integers(ends[1], "col"), values
    if layout == "dia":  # zeros pad the diagonals, so they are no entries
        offsets = as_integers(arrays["offsets"], "offsets")
        if len(offsets) != len(values):
            raise TypeError(f"there are {len(offsets)} offsets for {len(values)} diagonals.")
        diagonals, cols = np.nonzero(values[:, : shape[1]])
        rows = cols - offsets[diagonals]
        inside = (rows >= 0) & (rows < shape[0])
        return rows[inside], cols[inside], values[diagonals, cols][inside]
    height, width = values.shape[1:] or (1, 1)
    if not height * width or shape[0] % height or shape[1] % width:
        raise TypeError(f"blocks of {height} by {width} do not tile the shape {shape}.")
    n_major, n_minor = shape[::-1] if layout == "csc" else (shape[0] // height, shape[1] // width)
    starts, minor = as_integers(arrays["indptr"], "indptr"), as_integers(arrays["indices"], "indices")
    counts = np.diff(starts)
    if (
        len(starts) != n_major + 1
        or starts[0]
        or (counts < 0).any()
        or not starts[-1] == len(minor) == len(values)
    ):
        raise TypeError(f"indptr must rise from 0 to the {len(values)} values in {n_major} steps.")
    check_range(minor, "The matrix's indices", n_minor)
    major = ragged_range(counts)[0]
    if layout != "bsr":
        return (minor, major, values) if layout == "csc" else (major, minor, values)
    block, down, across = np.unravel_index(np.arange(values.size), values.shape)
    return major[block] * height + down, minor[block] * width + across, values.ravel()


def write(stream: IO[bytes], W: Operator) -> None:
    from scipy.sparse import save_npz

    content = io.BytesIO()  # a zip archive seeks, which a compressing stream cannot
    save_npz(content, W.to_scipy())
    stream.write(content.getbuffer())
