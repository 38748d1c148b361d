"""Our own format, and the saved files that every later release must open."""

import hashlib
import json
import pickle
import struct
import zlib
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import structmat as sm

FIXTURES = Path(__file__).parents[1] / "fixtures/383ead8"
MASK = [[1, 1, 1], [0, 1, 1]]
LABELS = ("a", 7, (0, "b"), 2.5, "é")
PATTERNS = {
    "grid": lambda: sm.grid((3, 4), connectivity=8, periodic=(True, False)),
    "masked": lambda: sm.grid((2, 3), mask=MASK).with_labels(LABELS),
    "laplacian": lambda: sm.grid((3, 3), share=True).laplacian(),
    "triangle": lambda: sm.triangular((3, 4), unit=True),
    "networkx": lambda: sm.graph(nx.grid_2d_graph(2, 3)),
    "bipartite": lambda: sm.graph(
        [("g", "x"), ("h", "y")], sources=["g"], targets=["y", "x"], unknown="drop"
    ),
    "summed": lambda: sm.Pattern(2, [0, 0, 1], [1, 1, 0], [0, 1, -1], [0.1, -2, 3], n_params=3),
    "tied": lambda: sm.grid(4).tie([("E", 2), ("I", 1), ("E", 2)]),
    "empty": lambda: sm.Pattern((0, 2), [], []),
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
def test_everything_is_kept(tmp_path, name, dtype):
    pattern = PATTERNS[name]()
    theta = torch.randn(pattern.n_params, 2, dtype=dtype).T.conj()
    sm.write(tmp_path / "a.safetensors", sm.Operator(pattern, theta))
    back = sm.read(tmp_path / "a.safetensors")
    assert back.pattern == pattern and repr(back.pattern) == repr(pattern)
    assert back.pattern.param_labels == pattern.param_labels
    assert back.dtype == dtype and torch.equal(back.theta, theta)
    assert all(map(torch.equal, back.pattern.terms, pattern.terms))
    assert back.pattern._structure.distinct == (pattern.nnz == len(pattern.terms.rows))
    if name in ("grid", "masked"):
        assert torch.equal(back.pattern.to_fields(theta), pattern.to_fields(theta))
    if name == "bipartite":
        assert back.pattern.edge_params.tolist() == [0, -1]


@pytest.mark.parametrize("derive", [lambda grid: grid, sm.Pattern.laplacian])
def test_a_big_grid_takes_a_few_kilobytes(tmp_path, derive):
    pattern = derive(sm.grid((4096, 4096), share=True))
    sm.write(tmp_path / "a.safetensors", sm.Operator(pattern, torch.ones(2)))
    assert (tmp_path / "a.safetensors").stat().st_size < 5000
    assert repr(sm.read(tmp_path / "a.safetensors").pattern) == repr(pattern)


def test_a_label_that_needs_a_pickle_is_refused(tmp_path):
    W = sm.Operator(sm.grid(2).with_labels([frozenset(), np.int64(1)]), torch.ones(1))
    with pytest.raises(TypeError, match="frozenset.*with_labels"):
        sm.write(tmp_path / "a.safetensors", W)


def test_a_pattern_tied_by_such_labels_is_refused(tmp_path):
    W = sm.Operator(sm.grid(3).tie(np.array(["2020-01-02", "2020-01-01"], "datetime64[D]")), torch.ones(2))
    with pytest.raises(TypeError, match="strings"):
        sm.write(tmp_path / "a.safetensors", W)
    assert not list(tmp_path.iterdir())


def by_the_manual(path, arrays=(), sizes=(), version="1", **changes):
    """Write a 2×2 file as docs/format.md describes it, without the library's code."""
    blobs = {}
    for name, values in ({"rows": [0, 1], "cols": [1, 0], "params": [0, 0]} | dict(arrays)).items():
        words = [struct.pack("<q", b - a) for a, b in zip([0, *values], values, strict=False)]
        blobs[name] = bytes(word[plane] for plane in range(8) for word in words)
    sizes = {name: len(blob) for name, blob in blobs.items()} | dict(sizes)
    plain = {"shape": [2, 2], "n_params": 1, "grid": None, "has_fields": False, "complex": False}
    text = json.dumps(plain | {"sizes": sizes} | changes)
    tensors = {
        name: torch.tensor(list(zlib.compress(blob)), dtype=torch.uint8) for name, blob in blobs.items()
    }
    tensors["theta"] = torch.tensor([3.0])
    crc = zlib.crc32(text.encode() + b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors)))
    save_file(tensors, path, {"structmat": version, "pattern": text, "crc32": f"{crc:08x}"})
    return path


def test_the_manual_describes_the_format(tmp_path):
    assert sm.read(by_the_manual(tmp_path / "a")).to_dense().tolist() == [[0, 3], [3, 0]]


def test_a_file_cannot_promise_distinct_entries(tmp_path):
    W = sm.read(by_the_manual(tmp_path / "a", {"rows": [0, 0], "cols": [1, 1]}, distinct=True))
    assert W.pattern.nnz == 1


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"version": "3"}, "version 3.*Upgrade"),
        ({"arrays": {"rows": [0, 2]}}, "rows must lie"),
        ({"arrays": {"params": [0, 1]}}, "params must lie"),
        ({"arrays": {"cols": [0]}}, "differ in length"),
        ({"arrays": {"start": [0, 0, 0], "step": [1, 1, 0], "length": [3]}}, "rows must lie"),
        ({"arrays": {"start": [0, 0, 0], "step": [0, 0, 0], "length": [2**59]}}, "max_bytes"),
        ({"sizes": {"rows": 8}}, "does not unpack"),
        ({"sizes": {"rows": 10**13}}, "max_bytes"),
        ({"sizes": {"mask": 1}}, "does not follow"),
        ({"shape": [2, 10**15]}, "max_bytes"),
        ({"shape": "2x2"}, "shape"),
        ({"n_params": 2}, "theta has 1 values"),
        ({"complex": True}, "does not follow"),
        (
            {"grid": {"shape": [3], "offsets": [[1]], "periodic": [0], "symmetric": 1, "share": 1}},
            "does not fit",
        ),
    ],
)
def test_a_file_is_validated_whatever_its_checksum(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        sm.read(by_the_manual(tmp_path / "a", **changes))


def test_a_checkpoint_is_not_an_operator():
    with pytest.raises(ValueError, match="not made by sm.write"):
        sm.read(FIXTURES / "linear_v1.safetensors")


def test_a_version_1_file_opens():
    W = sm.read(FIXTURES / "operator_v1.safetensors")
    assert W.pattern == sm.grid((2, 3), mask=MASK).laplacian().with_labels(LABELS)
    assert W.theta.tolist() == [1, 2, 3, 4, 5]
    assert W.to_dense()[1].tolist() == [-1, 7, -2, -4, 0]
    assert W.pattern.unflatten(torch.arange(1, 6)).tolist() == [[1, 2, 3], [0, 4, 5]]
    with safe_open(FIXTURES / "operator_v1.safetensors", "pt") as file:
        assert file.get_tensor("theta").tolist() == [1, 2, 3, 4, 5]


def test_a_version_1_checkpoint_opens():
    state = load_file(FIXTURES / "linear_v1.safetensors")
    layer = sm.nn.Linear(sm.grid(3))
    layer.load_state_dict(state)
    assert layer(torch.tensor([1.0, 10, 100])).tolist() == [20.5, 302.5, 30.5]
    terms = [(0, 1, 0), (1, 0, 0), (1, 2, 1), (2, 1, 1)]
    content = struct.pack("<3q", 3, 3, 2) + b"".join(struct.pack("<3qd", *term, 1) for term in terms)
    assert bytes(state["_extra_state"].tolist()) == b"\x01" + hashlib.sha256(content).digest()


def test_a_version_1_pickle_opens():
    pattern = pickle.loads((FIXTURES / "pattern_v1.pickle").read_bytes())
    assert pattern == PATTERNS["masked"]()
    assert pattern.offsets == ((0, 1), (1, 0))
