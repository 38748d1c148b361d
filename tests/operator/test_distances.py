"""squared_distance, against gathering both ends in plain torch."""

import networkx as nx
import pytest
import torch

import structmat as sm
from structmat.pattern.index_maps import pairs
from structmat.pattern.terms.differences import Differences
from tests.helpers import check_step, close, dense, leaf, pattern_named

NAMES = [
    "grid",
    "grid 1x1",
    "grid 8 directed",
    "grid periodic",
    "grid speckled",
    "karate",
    "multigraph",
    "band",
    "skew",
    "small triangle",
    "grid frozen",
]


def gathered(pattern, h):
    rows, cols = pattern.endpoints(h.device)
    difference = h[..., rows, :] - h[..., cols, :]
    return (difference * difference.conj()).real.sum(-1)


def check_distances(pattern, backend, device):
    """With features side by side, and with channels first."""
    n = pattern.shape[0]
    for h, view in (
        (leaf(2, n, 3, device=device), lambda h: h),
        (leaf(2, 3, n, device=device), lambda h: h.mT),
    ):
        check_step(
            lambda h, view=view: pattern.squared_distance(view(h), backend=backend),
            lambda h, view=view: gathered(pattern, view(h)),
            h,
        )


@pytest.mark.parametrize("name", NAMES)
def test_value_and_gradient(name, backend, device):
    check_distances(pattern_named(name), backend, device)


def test_many_edges_give_the_same_bits_on_any_number_of_threads():
    graph, h, found = sm.graph(nx.gnm_random_graph(500, 5000, seed=0)), leaf(500, 3), []
    before = torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        d = graph.squared_distance(h)
        found.append(torch.autograd.grad(d, h, d)[0])
    torch.set_num_threads(before)
    assert torch.equal(*found)
    check_step(graph.squared_distance, lambda h: gathered(graph, h), h)


@pytest.mark.parametrize("name", ["grid", "karate"])
def test_nothing_cancels_far_from_the_origin(name, backend, device):
    p = pattern_named(name)
    h = (1e15 + torch.randint(4, (3, p.shape[0]), device=device).double()).requires_grad_()
    check_step(lambda h: p.squared_distance(h.mT, backend=backend), lambda h: gathered(p, h.mT), h)


@pytest.mark.parametrize(
    "make", [lambda: sm.grid((2, 3)), lambda: sm.graph([(0, 1), (2, 1), (1, 0), (5, 5)])]
)
def test_every_derivative(make, backend):
    p, h = make(), leaf(6, 3)

    def ours(h):
        return p.squared_distance(h, backend=backend)

    assert torch.autograd.gradcheck(ours, h, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ours, h, check_fwd_over_rev=True)
    close(*(torch.func.hessian(lambda h, f=f: f(h).exp().sum())(h) for f in (ours, lambda h: gathered(p, h))))
    close(torch.func.vmap(ours, in_dims=1)(many := leaf(6, 4, 3)), gathered(p, many.transpose(0, 1)))


def test_compiled_exported_and_traced():
    class Affinities(torch.nn.Module):
        def forward(self, images):
            return (-grid.squared_distance(grid.flatten(images).mT)).exp()

    grid, module, images = sm.grid((4, 5)), Affinities(), leaf(2, 3, 4, 5)
    for program in (
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        torch.export.export(module, (images,)).module(),
        torch.jit.trace(module, images),
    ):
        check_step(program, lambda images: (-gathered(grid, images.flatten(2).mT)).exp(), images)


def test_complex_half_and_empty():
    p = pattern_named("karate")
    check_step(p.squared_distance, lambda h: gathered(p, h), leaf(34, 3, dtype=torch.cdouble))
    h = torch.randn(34, 3).bfloat16()
    assert torch.equal(p.squared_distance(h), gathered(p, h.double()).bfloat16())
    assert p.squared_distance(torch.ones(34, 0)).tolist() == [0] * 78
    assert p.squared_distance(torch.ones(0, 34, 3)).shape == (0, 78)
    assert p.squared_distance(torch.ones(34, 3, device="meta")).shape == (78,)


def test_an_image_is_neither_copied_nor_listed(monkeypatch):
    grid, images = sm.grid((30, 40), connectivity=2), leaf(2, 3, 30, 40)
    with monkeypatch.context() as patch:
        patch.setattr(type(grid._structure.terms), "listed", None)
        patch.setattr(torch.Tensor, "contiguous", None)
        d = grid.squared_distance(grid.flatten(images).mT)
        (gradient,) = torch.autograd.grad(d, images, d)
    assert gradient.is_contiguous()
    close(d, gathered(grid, images.flatten(2).mT))


def test_its_terms_are_those_of_the_laplacian():
    p, theta = pattern_named("karate"), leaf(78)
    terms = Differences(pairs(p._structure)).listed()
    close(dense(sm.Pattern(34, *terms.first, terms.coefs), theta), dense(p.laplacian(), theta))


@pytest.mark.parametrize(
    ("pattern", "h", "error", "words"),
    [
        (sm.grid(3), torch.ones(3), ValueError, r"\(\.\.\., 3, F\).*\(3,\)"),
        (sm.grid(3), torch.ones(4, 2), ValueError, r"\(4, 2\)"),
        (sm.grid(3), torch.ones(3, 2, dtype=torch.int64), TypeError, "int64"),
        (sm.grid(3), [[1.0]] * 3, TypeError, "list"),
        (sm.dense((2, 3)), torch.ones(2, 2), ValueError, "square"),
        (sm.grid(4, share=True), torch.ones(4, 2), ValueError, "parameter 0 is shared"),
    ],
)
def test_errors(pattern, h, error, words):
    with pytest.raises(error, match=words):
        pattern.squared_distance(h)
