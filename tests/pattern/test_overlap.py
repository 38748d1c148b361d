"""`p | q` and `p & q` are the patterns of the two masks, combined."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import structmat as sm
from tests.helpers import PATTERNS, check_step, chooser, leaf, pattern_named


def mask_of(pattern):
    mask = torch.zeros(pattern.shape, dtype=torch.bool)
    mask[pattern.terms[:2]] = True
    return mask


@pytest.mark.parametrize("name", PATTERNS)
def test_they_agree_with_masks(name):
    p = pattern_named(name).with_labels(None)
    others = sm.banded(p.shape, 12, 2), sm.triangular(p.shape, upper=True, diagonal=2)
    for q in (*others[: 1 + (p.shape[0] < 200)], sm.random(p.shape, density=0.02, seed=0)):
        a, b = mask_of(p), mask_of(q)
        for found, mask in ((p | q, a | b), (q & p, a & b)):
            rows, cols, params, coefs = found.terms
            assert torch.equal(torch.stack([rows, cols], 1), mask.nonzero()) and (coefs == 1).all()
            assert torch.equal(params, torch.arange(found.n_params)) and found.shape == p.shape


def test_attention_counts_the_overlap_once(backend, device):
    tokens = torch.arange(150)
    is_global = (tokens < 2)[:, None] | (tokens < 2)
    p = (sm.banded(150, 20, 20) | sm.from_mask(is_global)) & sm.triangular(150)
    allowed = (((tokens[:, None] - tokens).abs() <= 20) | is_global).tril()
    assert pickle.loads(pickle.dumps(p)) == sm.from_mask(allowed)
    check_step(
        lambda q, k, v: (
            sm.Operator(p, p.dot(q, k, backend=backend) / 2, backend=backend).normalize("softmax") @ v
        ),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, allowed.to(device)),
        *(leaf(2, 150, 4, device=device) for _ in range(3)),
    )


def test_bands_and_triangles_are_not_listed():
    n = 40_000
    causal = sm.toeplitz(n) & sm.triangular(n) | sm.banded(n, 0, 1)
    assert causal.n_params == n * (n + 1) // 2 + n - 1 and causal._structure.terms.as_runs()


def test_grids_keep_their_layout_and_their_pixels():
    near, far = sm.grid((60, 70)), sm.grid((60, 70), offsets=[(0, 1), (5, 5)])
    assert [chooser(p).layout_for(16) for p in (near | far, near & far)] == ["runs", "runs"]
    assert (near | far).unflatten(torch.zeros(4200)).shape == (60, 70) and near | far is near | far


def test_they_compile_into_one_graph():
    band, triangle, x = sm.banded(5, 1, 1), sm.triangular(5), torch.randn(5, 2)

    def scores(x):
        return (band | triangle).dot(x, x), (band & triangle).dot(x, x)

    torch.testing.assert_close(torch.compile(scores, backend="eager", fullgraph=True)(x), scores(x))


def test_labels_and_shapes_must_agree():
    named = sm.graph([("a", "b")])
    assert (sm.symmetric(2) & named).row_labels == ("a", "b")
    with pytest.raises(ValueError, match="same labels"):
        named | sm.graph([("b", "a")])
    with pytest.raises(ValueError, match="intersection needs equal shapes"):
        named & sm.symmetric(3)
    with pytest.raises(TypeError, match="unsupported operand"):
        named | 1
