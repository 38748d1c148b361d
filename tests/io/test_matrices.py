"""Matrix Market and SciPy files, the public files, damage to any format, and writing."""

import gzip
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

import structmat as sm
from tests.helpers import dense

GENERAL = "%%MatrixMarket matrix coordinate real general\n"
SYMMETRIC = GENERAL.replace("general", "symmetric")
SKEW = GENERAL.replace("general", "skew-symmetric")
ARRAY = GENERAL.replace("coordinate", "array")


def read(tmp_path, content, name="a.mtx", **arguments):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sm.read(tmp_path / name, **arguments)


@pytest.mark.filterwarnings("ignore:.*(repeated entries|Washington)")
@pytest.mark.parametrize(
    "name, shape, nnz, n_params, total",
    [
        ("bcsstk13.mtx", (2003, 2003), 83883, 42943, None),
        ("zenios.mtx", (2873, 2873), 27191, None, None),
        ("west0067.mtx", (67, 67), 294, 294, None),
        ("karate.mtx", (34, 34), 156, 78, 156),
        ("full_symmetric.mtx", (4, 4), 16, 10, None),
        ("plskz362.mtx", (362, 362), 1760, 880, None),
        ("mhd1280b.mtx", (1280, 1280), 22778, None, None),
        ("illc1033.mtx.gz", (1033, 320), 4732, 4732, None),
        ("general_dup.mtx", (3, 3), 5, 5, 120),
        ("crlf_freeformat.mtx", (5, 5), 8, 8, None),
        ("cora.cites", (2708, 2708), 5429, 5429, 5429),
        ("cora_adj_scipy.npz", (2708, 2708), 13264, 13264, None),
        ("herm_full_edgelist.csv", (448, 448), 6625, 6625, 39702),
        ("as20graph.txt", (6474, 6474), 26467, 26467, 26467),
        ("drugcell_ont.txt", (5094, 5094), 62920, 62920, 62920),
        ("migration.csv", (10, 10), 35, 35, 38.673315),
        ("city_distances.csv", (28, 28), 756, 756, 3993242),
    ],
)
def test_public_files(data, name, shape, nnz, n_params, total):
    W = sm.read(data / name)
    assert (W.shape, W.pattern.nnz) == (shape, nnz)
    assert n_params in (None, W.pattern.n_params)
    assert total is None or W.to_scipy().sum() == pytest.approx(total)
    assert W.pattern.row_labels == W.pattern.col_labels
    if ".mtx" in name:
        assert (W.to_scipy() != scipy.sparse.csr_array(scipy.io.mmread(data / name))).nnz == 0


def test_cora(data):
    assert sm.read(data / "cora.cites", symmetric=True).pattern.n_params == 5278
    with pytest.raises(ValueError, match="not a SciPy sparse matrix.*adj_data"):
        sm.read(data / "cora.npz")


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("unit", [1, 1 + 2j])
def test_matrix_market_as_scipy_writes_it(tmp_path, layout, symmetry, unit):
    a = np.array([[1.0, 0, 2], [3, 4, 0], [5, 0, 6]]) * unit
    a = {"general": a[:2], "symmetric": a + a.T, "skew-symmetric": a - a.T, "hermitian": a + a.conj().T}[
        symmetry
    ]
    scipy.io.mmwrite(tmp_path / "a.mtx", layout(a), symmetry=symmetry)
    W = sm.read(tmp_path / "a.mtx")
    assert np.array_equal(dense(W.pattern, W.theta), a)
    tied = symmetry != "general" and (symmetry != "hermitian" or unit == 1)
    assert W.theta.tolist() == (np.triu(a) if tied else a)[(np.triu(a) if tied else a) != 0].tolist()
    assert sm.read(tmp_path / "a.mtx", symmetric=False).theta.tolist() == a[a != 0].tolist()


@pytest.mark.parametrize(
    "text",
    [
        GENERAL + "2 2 2\n2 1 0\n1 2 150 ",
        GENERAL + "2 2 2\n% remark\n1 2 +1.5D2\n\n\t2\xa01\t0.\n",
        (GENERAL + "% Zoë\n\n 2 2 2\n1 2 150\n2 1 0\n").replace("\n", "\r").encode("cp1252"),
        (GENERAL.upper() + "2 2 2\n1 2 150\n2 1 0\n").encode("utf-16"),
    ],
)
def test_matrix_market_spellings(tmp_path, text):
    W = read(tmp_path, text, "renamed.txt", nodes=["a", "b"])
    assert W.to_dense().tolist() == [[0, 150], [0, 0]]
    assert (W.theta.tolist(), W.pattern.col_labels) == ([150, 0], ("a", "b"))


@pytest.mark.parametrize(
    "text, message",
    [
        *(
            (GENERAL + "2 2 1\n" + line, "Line 3 is")
            for line in ("1 1 1,5", "1 1 1 7", "1 1 2x", "1 1.5 2", "1 1")
        ),
        (GENERAL + "2 2 1\n1 1 2\0\n", "Line 3 has a NUL"),
        (GENERAL + "2 2 1\n1 1 1e999\n", "line 3 is too large"),
        (GENERAL + "%\n2 2 2\n1 1 1\n3 1 1\n", "Line 5: Row index out of bounds"),
        (GENERAL + "2 2 1\n1 0 1\n", "Line 3: Column index out of bounds"),
        (GENERAL + "2 2 2\n1 1 1\n", "announces 2 entries, but the file has 1"),
        (GENERAL + "2 2 1\n1 1 1\n2 2 1\n", "announces 1 entries, but the file has 2"),
        (GENERAL + "2 -2 1\n", "Line 2 must give"),
        (GENERAL + f"2 2 {10**15}\n1 1 1\n", "max_bytes"),
        (GENERAL + f"{10**12} 2 1\n1 1 1\n", "max_bytes"),
        (ARRAY + "1000000 1000000\n1\n", "max_bytes"),
        (ARRAY.replace("general", "symmetric") + "2 2\n1\n2\n", "announces 3 entries"),
        (SYMMETRIC + "2 2 2\n2 1 1\n1 2 1\n", "line 4 mirrors line 3"),
        (SYMMETRIC + "2 3 0\n", "square"),
        (SKEW + "2 2 1\n1 1 1\n", "diagonal.*line 3"),
        (GENERAL.replace("real", "quaternion"), "Line 1 must name"),
        (GENERAL, "ends before"),
        ("2 2 1\n1 1 1\n", "starts with %%MatrixMarket"),
    ],
)
def test_a_broken_matrix_market_file(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_limits_and_dtypes(tmp_path):
    assert read(tmp_path, GENERAL + f"{10**12} {10**12} 1\n7 1 1\n", max_bytes=10**13).shape == (10**12,) * 2
    assert read(tmp_path, ARRAY + "0 3\n").shape == (0, 3)
    with pytest.raises(ValueError, match="unpacked file.*max_bytes=10000"):
        read(tmp_path, gzip.compress(b" " * 10**6), max_bytes=10**4)
    with pytest.raises(ValueError, match="too large for torch.float16"):
        read(tmp_path, ARRAY + "1 1\n1e6\n", dtype=torch.float16)
    with pytest.raises(ValueError, match="complex"):
        read(tmp_path, ARRAY.replace("real", "complex") + "1 1\n1 2\n", dtype=torch.float32)
    with pytest.raises(ValueError, match="sep= does not apply"):
        read(tmp_path, ARRAY + "1 1\n1\n", sep=",")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize(
    "saved, loaded", [("f4", torch.float32), ("i2", torch.float64), ("c16", torch.complex128)]
)
def test_npz_as_scipy_writes_it(tmp_path, layout, saved, loaded):
    a = np.kron([[1, 0, 2], [0, 3, 0]], [[1, 2], [3, 4]]).astype(saved)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(a).asformat(layout))
    W = sm.read(tmp_path / "a.npz")
    assert np.array_equal(dense(W.pattern, W.theta), a)
    assert (W.dtype, W.theta.tolist()) == (loaded, a[a != 0].tolist())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"indices": [0, 2]}, "out of range"),
        ({"indices": [0, -1]}, "out of range"),
        ({"indices": [0.0, 1.0]}, "integers"),
        ({"indptr": [0, 3, 2]}, "indptr"),
        ({"indptr": [0, 2]}, "index pointer"),
        ({"shape": [2, 10**15]}, "max_bytes"),
        ({"format": "lil"}, "format lil"),
        ({"data": ["a", "b"]}, "numbers"),
        ({"data": np.array([1, None])}, "pickled"),
    ],
)
def test_a_broken_npz_file(tmp_path, change, message):
    parts = {"format": "csr", "shape": [2, 2], "data": [1.0, 2.0], "indices": [0, 1], "indptr": [0, 1, 2]}
    np.savez(tmp_path / "a.npz", **parts | change)
    with pytest.raises(ValueError, match=message):
        sm.read(tmp_path / "a.npz")


def test_an_array_that_claims_terabytes_and_a_pickle_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    np.savez(tmp_path / "a.npz", format="coo", shape=[2, 2])
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("data.npy", header.getvalue())
    with pytest.raises(ValueError, match="8 TB.*max_bytes"):
        sm.read(tmp_path / "a.npz")
    with pytest.raises(ValueError, match="a pickle"):
        read(tmp_path, pickle.dumps([1]), "a.npz")


@pytest.mark.parametrize("name", ["a.mtx", "a.MTX.gz", "a.npz", "a.csv", "a.tsv.xz", "a.safetensors.bz2"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_round_trips(tmp_path, device, name, dtype):
    for pattern in (
        sm.grid((2, 3)),
        sm.symmetric(3, skew=True),
        sm.triangular((2, 3), unit=True),
        sm.Pattern(3, [], []),
    ):
        theta = torch.randn(pattern.n_params, dtype=dtype)
        theta[:1] = 0
        sm.write(tmp_path / name, sm.Operator(pattern, theta.to(device).requires_grad_()))
        back = sm.read(tmp_path / name)
        assert torch.equal(back.to_dense().double(), dense(pattern, theta.double()))
        assert back.pattern.nnz == pattern.nnz
        if "mtx" in name.lower() and pattern.shape[0] == pattern.shape[1]:
            assert back.pattern.n_params == pattern.n_params


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name, format",
    [
        ("a.mtx", None),
        ("a.csv", None),
        ("a.csv", "table"),
        ("a.npz", None),
        ("a.safetensors", None),
        ("a.txt.gz", None),
    ],
)
def test_damage_gives_an_error_or_a_sound_operator(tmp_path, name, format):
    pattern = sm.grid((2, 3)).with_labels(list("abcdef") if name == "a.csv" else None)
    W = sm.Operator(pattern, torch.arange(1.0, 8, dtype=torch.float64))
    sm.write(tmp_path / name, W, format=format)
    clean, rng, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(120):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at, size = rng.randrange(len(content) + 1), rng.choice([0, 1, 1, 1, 1, 5, 10**4])
            content[at : at + size] = rng.choice(
                [b"", rng.randbytes(1), bytes([rng.choice(b'\n \t,;"#%-.e09')])]
            )
        try:
            back = read(tmp_path, bytes(content), name)
        except ValueError as error:
            assert type(error) is ValueError and name in str(error)
            refused += 1
            continue
        rows, cols, params, _ = back.pattern.terms
        sm.Pattern(back.pattern.shape, rows, cols, params, n_params=len(back.theta))  # checks every index
        if name.endswith((".npz", ".safetensors")):  # these have checksums
            assert torch.equal(back.to_dense(), W.to_dense())
    assert refused > 30


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path, W = tmp_path / "a.csv", sm.Operator(sm.grid(3), torch.ones(2))
    path.write_text("old")
    with pytest.raises(ValueError, match="finite"):
        sm.write(path, W * float("nan"))

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        sm.write(path, W)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_writing_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "a.mtx", tmp_path / "link.mtx"
    path.touch(0o600)
    link.symlink_to(path)
    sm.write(link, sm.Operator(sm.grid(3), torch.ones(2)))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert sm.read(path).pattern == sm.grid(3)


@pytest.mark.parametrize(
    "name, theta, message",
    [
        ("a.xlsx", torch.ones(2), "suffix"),
        ("a.mtx", torch.ones(4, 2), "batch"),
        ("a.csv", torch.ones(2, dtype=torch.complex64), "real weights"),
        ("a.npz", torch.ones(2, device="meta"), "meta"),
        ("nowhere/a.npz", torch.ones(2), "folder"),
    ],
)
def test_what_cannot_be_written(tmp_path, name, theta, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        sm.write(tmp_path / name, sm.Operator(sm.grid(3), theta))
    assert not list(tmp_path.iterdir())
