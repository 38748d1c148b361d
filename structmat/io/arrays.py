"""NumPy's, SciPy's and MATLAB's files. Their own libraries load them, once the sizes are known to be allowed."""

from __future__ import annotations

import io
import math
import pickle
import subprocess
import sys
import zipfile
import zlib
from typing import IO, Any

import numpy as np

from ..operator import Operator
from ..pattern.matrices import is_scipy
from .edges import Listing, matrix_operator, with_given_labels, without_repeats
from .request import Request, parsing

# The parts of a SciPy archive, and the kinds of dtype that each may have.
_PARTS = dict.fromkeys(["shape", "indices", "indptr", "row", "col", "coords", "offsets"], "iu")
_PARTS |= {"format": "SU", "data": "biufc"}
# A damaged type tag makes `loadmat` crash its interpreter, so it gets one of its own.
_LOADMAT = (
    "import io, pickle, sys, scipy.io\n"
    "pickle.dump(scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read())), sys.stdout.buffer)"
)


def could_be_edges(array: Any, integers: bool) -> bool:
    """Whether these could be rows of two node numbers, perhaps with a weight. A few floats are a matrix."""
    if array.shape[1] not in (2, 3) or len(array) <= (array.shape[1] if integers else 4):
        return False
    ends = array[:, :2].astype(complex)
    return bool((ends == abs(ends).round()).all() and abs(ends).max() > 1)


def _operator(matrix: Any, request: Request) -> Operator:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biufc":
        raise ValueError(
            f"A matrix is 2-D and holds numbers, but this is {matrix.dtype} of shape {matrix.shape}."
        )
    request.allow_shape(matrix.shape)
    views = () if is_scipy(matrix) or request.format else (matrix, matrix.T)
    if any(could_be_edges(view, matrix.dtype.kind in "iu") for view in views):
        raise ValueError(
            f"Whole numbers of shape {matrix.shape} could be edges or a matrix. Pass format='npy' (or 'mat') "
            "for a matrix, or load the edges and give them to sm.graph."
        )
    with parsing("matrix has an index out of range, so it"):
        if hasattr(matrix, "indptr"):  # compiled code believes these indices
            if (np.diff(matrix.indptr) < 0).any():
                raise ValueError("indptr must not fall")
            matrix.check_format(full_check=True)
        rows, cols = np.array(
            (coo := matrix.tocoo()).coords if is_scipy(matrix) else matrix.nonzero(), np.int64
        )
    values = coo.data if is_scipy(matrix) else matrix[rows, cols]
    dtype = values.dtype.char if values.dtype.char in "efdFD" else "D" if values.dtype.kind == "c" else "d"
    listing = Listing(
        matrix.shape, rows, cols, values.astype(dtype), lambda i: f"entry ({rows[i]}, {cols[i]})"
    )
    return with_given_labels(matrix_operator(without_repeats(listing, request), request.symmetric), request)


def _check_header(content: bytes, name: str, kinds: str, request: Request) -> None:
    stream, npy = io.BytesIO(content), np.lib.format
    with parsing(name):
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    if dtype.kind not in kinds:
        holds = "pickled objects, which are never loaded" if dtype.hasobject else dtype
        raise ValueError(f"Values must be numbers and indices integers, but the {name} holds {holds}.")
    request.allow(math.prod(shape) * dtype.itemsize, f"The {name} of shape {shape}")


def read_npy(data: bytes, request: Request) -> Operator:
    _check_header(data, "array", "biufc", request)
    with parsing("array"):
        array = np.load(io.BytesIO(data), allow_pickle=False)
    return _operator(array, request)


def open_archive(data: bytes, request: Request) -> zipfile.ZipFile:
    with parsing("archive"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    request.allow(sum(member.file_size for member in archive.infolist()), "The unpacked archive")
    return archive


def read_npz(data: bytes, request: Request) -> Operator:
    from scipy.sparse import load_npz

    archive = open_archive(data, request)
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    if not {"format", "shape", "data"} <= members.keys():
        raise ValueError(
            f"This archive is not a SciPy sparse matrix, which has 'format', 'shape' and 'data'; it holds "
            f"{list(members)[:12]}. Open it with numpy.load and pass a matrix to sm.as_operator, or unpack it."
        )
    for name in sorted(members.keys() & _PARTS.keys()):
        with parsing("archive"), archive.open(members[name]) as member:
            start = member.read(2**14)
        _check_header(start, f"array {name!r}", _PARTS[name], request)
    with parsing("archive"):
        matrix = load_npz(io.BytesIO(data))
    return _operator(matrix, request)


def read_mat(data: bytes, request: Request) -> Operator:
    from scipy.io import matlab

    with parsing("MATLAB file"):
        parts = matlab.varmats_from_mat(io.BytesIO(data)) if data.startswith(b"MATLAB") else []
    size = 0
    for _, part in parts:
        packed, stream = part.getvalue(), zlib.decompressobj()
        packed = packed[136:] if 15 in packed[128:132] else b""  # the tag of a compressed variable
        while packed:
            with parsing("MATLAB file"):
                size, packed = size + len(stream.decompress(packed, 2**24)), stream.unconsumed_tail
            request.allow(size, "The unpacked file")
    child = subprocess.run([sys.executable, "-P", "-c", _LOADMAT], input=data, capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "SciPy's reader crashed"
        raise ValueError(f"The MATLAB file is damaged or cut short ({cause:.200}). Get the file again.")
    found = {name: value for name, value in pickle.loads(child.stdout).items() if hasattr(value, "dtype")}
    for name, value in list(found.items()):  # the SuiteSparse collection keeps its matrix in Problem.A
        found |= {f"{name}.{key}": value[key].item() for key in value.dtype.names or () if value.size == 1}
    found = {name: a for name, a in found.items() if hasattr(a, "dtype") and a.dtype.kind in "biufc"}
    wide = {name: array for name, array in found.items() if min(array.shape) > 1}
    return _operator(request.pick(found if request.key or not wide else wide, "matrix"), request)


def write_npz(stream: IO[bytes], W: Operator) -> None:
    from scipy.sparse import save_npz

    content = io.BytesIO()  # a zip archive seeks, which a compressing stream cannot
    save_npz(content, W.to_scipy())
    stream.write(content.getbuffer())
