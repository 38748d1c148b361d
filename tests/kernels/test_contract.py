"""Every builder on every backend, against dense torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import structmat as sm
from tests.helpers import LAYOUTS, PATTERNS, check_step, close, dense, leaf, pattern_named

# (θ's batch axes, x's shape around its node axis `None`, the product)
FORMS = [
    ((), (None,), "left"),
    ((), (None, 3), "left"),
    ((), (2, None, 70), "left"),
    ((), (3, None, 2), "left"),
    ((), (5, None), "matvec"),
    ((), (67, None), "right"),
    ((2,), (2, None), "matvec"),
    ((2, 1), (2, 20, None), "matvec"),
    ((3,), (None, 16), "left"),
]


def products(pattern, backend, form):
    def ours(theta, x):
        W = sm.Operator(pattern, theta, backend=backend)
        return W @ x if form == "left" else x @ W if form == "right" else W.matvec(x)

    def theirs(theta, x):
        W = dense(pattern, theta)
        return (
            W @ x if form == "left" else x @ W if form == "right" else torch.einsum("...ij,...j->...i", W, x)
        )

    return ours, theirs


def check_form(pattern, backend, device, batch, shape, form, dtype=torch.float64, needs=(True, True)):
    shape = [pattern.shape[form != "right"] if size is None else size for size in shape]
    theta = leaf(*batch, pattern.n_params, device=device, dtype=dtype).requires_grad_(needs[0])
    x = leaf(*shape, device=device, dtype=dtype).requires_grad_(needs[1])
    check_step(*products(pattern, backend, form), theta, x)


@pytest.mark.parametrize("name", PATTERNS)
def test_products_and_gradients(name, backend, device):
    pattern = pattern_named(name)
    for batch, shape, form in FORMS:
        check_form(pattern, backend, device, batch, shape, form, torch.float32)


@pytest.mark.parametrize("name", PATTERNS)
def test_each_gradient_alone(name, backend, device):
    for needs in ((True, False), (False, True)):
        for batch, shape, form in (FORMS[0], FORMS[1], FORMS[5]):
            check_form(pattern_named(name), backend, device, batch, shape, form, needs=needs)


@pytest.mark.parametrize("name", PATTERNS)
def test_dense_form_and_transpose(name, backend, device):
    pattern = pattern_named(name)
    theta = leaf(2, pattern.n_params, device=device)
    W, want = sm.Operator(pattern, theta, backend=backend), dense(pattern, theta)
    assert W.shape == want.shape and W.backend == backend
    check_step(lambda t: sm.Operator(pattern, t).to_dense(), lambda t: dense(pattern, t), theta)
    g = leaf(pattern.shape[0], device=device)
    close(W.T @ g, want.mT @ g)
    rows, cols, *_ = pattern.terms
    assert pattern.nnz == len(set(zip(rows.tolist(), cols.tolist(), strict=True)))


@st.composite
def patterns(draw):
    m, n, p = draw(st.integers(1, 9)), draw(st.integers(1, 9)), draw(st.integers(0, 6))
    term = st.tuples(st.integers(0, m - 1), st.integers(0, n - 1), st.integers(-1, p - 1), st.integers(-3, 3))
    terms = draw(st.lists(term, max_size=30))
    return sm.Pattern((m, n), *([term[k] for term in terms] for k in range(4)), n_params=p)


def test_random_patterns(backend, device):
    @given(patterns(), st.sampled_from(FORMS))
    def check(pattern, form):
        check_form(pattern, backend, device, *form)

    check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcasting_is_matmuls(layout, backend, device):
    pattern = LAYOUTS[layout]()
    for batch, x_batch in [
        ((2,), ()),
        ((1,), (3,)),
        ((1, 3), (2, 1)),
        ((3,), (2, 3)),
        ((2, 1, 2), (3, 1)),
        ((0,), ()),
    ]:
        check_form(pattern, backend, device, batch, (*x_batch, None, 2), "left")
        check_form(pattern, backend, device, batch, (*x_batch, 2, None), "right")
        check_form(pattern, backend, device, batch, (None,), "right")
    for shape in [(0, None), (2, 0, None)]:
        check_form(pattern, backend, device, (), shape, "matvec")
    check_form(pattern, backend, device, (), (None, 0), "left")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_and_expanded_tensors(layout, backend, device):
    pattern = LAYOUTS[layout]()
    theta, x = leaf(2 * pattern.n_params + 1, device=device), leaf(pattern.shape[1], 9, device=device)
    ours, theirs = products(pattern, backend, "matvec")
    for view in (
        lambda x: x.T,
        lambda x: x.T[1::2],
        lambda x: x[:, 0].expand(9, -1),
        lambda x: x.T._neg_view(),
    ):
        check_step(
            lambda t, x, v=view: ours(t[1::2], v(x)).sum(0),
            lambda t, x, v=view: theirs(t[1::2], v(x)).sum(0),
            theta,
            x,
        )
    assert ours(theta[1::2], x.T).is_contiguous()
    ours(theta[1::2], x.T).relu_().sum().backward()


class Tagged(torch.Tensor):
    pass


def test_results_for_a_tensor_subclass_can_be_changed_in_place(backend):
    pattern = sm.grid(5)

    def ours(theta, x):
        x = x.as_subclass(Tagged)
        y = (sm.Operator(pattern, theta, backend=backend) @ x).relu_()
        assert type(y) is Tagged
        return pattern.dot(y, x).relu_().as_subclass(torch.Tensor)

    check_step(
        ours, lambda theta, x: pattern.dot((dense(pattern, theta) @ x).relu(), x).relu(), leaf(4), leaf(5, 3)
    )
