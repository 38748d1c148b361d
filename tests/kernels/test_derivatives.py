"""Higher derivatives, forward mode and torch.func, on every layout and backend."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import structmat as sm
from tests.helpers import LAYOUTS, check_step, close, dense, leaf, path


def joint(f, transform):
    """A transform over θ and x as one vector, which brings in the mixed derivatives."""
    return lambda t, x: transform(lambda z: f(z[: len(t)], z[len(t) :]))(torch.cat([t, x]))


def scalar(f):
    return lambda t, x: (f(t, x) / 8).sin().sum()


def along(f):
    return lambda t, x: func.jvp(f, (t, x), (t.cos(), x.cos()))[1]


def many(tensor):
    return torch.stack([tensor, tensor.sin(), tensor.cos()], -1)


def dual(f, t, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(t, t.cos()), x)).tangent


def dual_gradient(f, t, x):
    with forward_ad.dual_level():
        t, x = forward_ad.make_dual(t, t.cos()), x.clone().requires_grad_()
        return forward_ad.unpack_dual(torch.autograd.grad(scalar(f)(t, x), x)[0]).tangent


def third_order(f, t, x):
    t, x = t.clone().requires_grad_(), x.clone().requires_grad_()
    loss = scalar(f)(t, x)
    for _ in range(3):
        grads = torch.autograd.grad(loss, (t, x), create_graph=True)
        loss = sum(g.square().sum() for g in grads)
    return grads


def through_batched_gradients(f, t, x):
    t, x = t.clone().requires_grad_(), x.clone().requires_grad_()
    parts = jacobian(f, (t, x), vectorize=True, create_graph=True)
    return torch.autograd.grad(sum(part.square().sum() for part in parts), (t, x))


TRANSFORMS = {
    "grad": lambda f, t, x: func.grad(scalar(f), (0, 1))(t, x),
    "vjp": lambda f, t, x: (lambda y, back: back(y))(*func.vjp(f, t, x)),
    "jvp": lambda f, t, x: along(f)(t, x),
    "jvp of jvp of jvp": lambda f, t, x: along(along(along(scalar(f))))(t, x),
    "vmap theta": lambda f, t, x: func.vmap(f, (1, None))(many(t), x),
    "vmap x": lambda f, t, x: func.vmap(f, (None, 1))(t, many(x)),
    "vmap both": lambda f, t, x: func.vmap(f, 1)(many(t), many(x)),
    "vmap nested": lambda f, t, x: func.vmap(func.vmap(f, (1, None)), (None, 1))(many(t), many(x)),
    "per-example": lambda f, t, x: func.vmap(func.grad(scalar(f)), (None, 1))(t, many(x)),
    "grad of vmap": lambda f, t, x: func.grad(scalar(func.vmap(f, (1, None))), (0, 1))(many(t), x),
    "jacrev": lambda f, t, x: func.jacrev(f, (0, 1))(t, x),
    "jacfwd": lambda f, t, x: func.jacfwd(f, (0, 1))(t, x),
    "hessian": lambda f, t, x: joint(scalar(f), func.hessian)(t, x),
    "jacrev of jacfwd": lambda f, t, x: joint(scalar(f), lambda h: func.jacrev(func.jacfwd(h)))(t, x),
    "jacfwd of jacfwd": lambda f, t, x: joint(scalar(f), lambda h: func.jacfwd(func.jacfwd(h)))(t, x),
    "jvp of jvp of grad": lambda f, t, x: along(along(func.grad(scalar(f))))(t, x),
    "dual": dual,
    "dual gradient": dual_gradient,
    "third order": third_order,
    "batched gradients": through_batched_gradients,
    "batched tangents": lambda f, t, x: jacobian(f, (t, x), vectorize=True, strategy="forward-mode")[0],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_transform_matches_dense(layout, transform, backend, device):
    p, run = LAYOUTS[layout](), TRANSFORMS[transform]
    theta, x = leaf(p.n_params, device=device).detach(), leaf(p.shape[1], device=device).detach()

    def both_sides(W, x):
        return (W @ x).tanh() @ W

    ours = run(lambda t, x: both_sides(sm.Operator(p, t, backend=backend), x), theta, x)
    close(ours, run(lambda t, x: both_sides(dense(p, t), x), theta, x), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(dtype, backend, device):
    p = LAYOUTS["runs"]()
    inputs = leaf(2, p.n_params, device=device, dtype=dtype), leaf(9, 2, device=device, dtype=dtype)

    def f(theta, x):
        return sm.Operator(p, theta, backend=backend) @ x

    options = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, **options)


def test_known_derivatives(backend, device):
    theta = torch.tensor([2.0, 3.0], device=device, requires_grad=True)
    x = torch.tensor([1.0, 10.0, 100.0], device=device, requires_grad=True)
    y = sm.Operator(path(), theta, backend=backend) @ x
    dtheta, dx = torch.autograd.grad(y.sum(), (theta, x), create_graph=True)
    close((y, dtheta, dx), ([20, 302, 30], [11, 110], [2, 5, 3]))
    close(torch.autograd.grad(dx.square().sum(), theta)[0], [14, 16])
    for jac in (func.jacrev, func.jacfwd):
        close(jac(lambda t: sm.Operator(path(), t, backend=backend) @ x)(theta), [[10, 0], [1, 100], [0, 10]])
    unit = sm.triangular(2, unit=True)
    close(
        func.jvp(lambda t: sm.Operator(unit, t, backend=backend) @ x[:2], (theta[:1],), (x[:1],))[1], [0, 1]
    )


def test_per_example_gradients_of_a_large_layer(backend, device):
    pattern = sm.random((3836, 5000), density=9632 / (3836 * 5000), seed=0)
    layer = sm.nn.Linear(pattern, backend=backend, device=device)
    x = torch.randn(638, 5000, device=device)

    def loss(params, x):
        return func.functional_call(layer, params, x).square().sum()

    each = func.vmap(func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)["theta"]
    layer(x).square().sum().backward()
    assert each.shape == (638, 9632)
    close(each.sum(0), layer.theta.grad)
    rows, cols = pattern.endpoints(device)
    close(each[637], 2 * layer(x[637])[rows] * x[637, cols])


def test_ensemble_of_layers(backend, device):
    layers = [sm.nn.Linear(path(), backend=backend, device=device) for _ in range(3)]
    x = torch.randn(4, 3, device=device)
    y = func.vmap(lambda *state: func.functional_call(layers[0], state, x))(*func.stack_module_state(layers))
    close(y, torch.stack([layer(x) for layer in layers]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_activation_checkpointing(layout, reentrant, backend, device):
    p = LAYOUTS[layout]()
    theta, x = leaf(p.n_params, device=device), leaf(p.shape[1], 2, device=device)
    y = checkpoint(
        lambda t, x: (sm.Operator(p, t, backend=backend) @ x).sin(), theta, x, use_reentrant=reentrant
    )
    y.sum().backward()
    close((theta.grad, x.grad), torch.autograd.grad((dense(p, theta) @ x).sin().sum(), (theta, x)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backward_saves_only_what_it_needs(layout, backend, device):
    p = LAYOUTS[layout]()
    theta, x = leaf(p.n_params, device=device), leaf(5, p.shape[1], device=device)
    for t, v, expected in [(theta, x, [theta, x]), (theta.detach(), x, [theta]), (theta, x.detach(), [x])]:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=saved: s.append(t.data_ptr()), lambda t: t):
            sm.Operator(p, t, backend=backend).matvec(v)
        assert saved == [tensor.data_ptr() for tensor in expected]


def test_detach_and_changes_in_place(backend, device):
    theta, x = leaf(2, device=device), leaf(3, device=device)
    W = sm.Operator(path(), theta, backend=backend)
    check_step(
        lambda t, x: W @ (W.detach() @ x),
        lambda t, x: dense(path(), t) @ (dense(path(), t).detach() @ x),
        theta,
        x,
    )
    for changed in (theta, x):
        y = W @ x
        with torch.no_grad():
            assert not (W @ x).requires_grad
            changed += 1
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.sum().backward()


def test_a_pattern_can_be_built_inside_a_transform():
    def f(theta):
        return sm.Operator(sm.graph(torch.tensor([[0, 1], [1, 2]]) + 0, symmetric=True), theta).degree().sum()

    close(func.grad(f)(torch.ones(2)), [2, 2])


def test_backward_through_a_forward_jacobian():
    p = path()

    def jacobian_of(matrix):
        return func.jacfwd(lambda t, x: (matrix(t) @ x).sin(), (0, 1))

    ours, theirs = jacobian_of(lambda t: sm.Operator(p, t)), jacobian_of(lambda t: dense(p, t))
    check_step(lambda *a: torch.cat(ours(*a), 1), lambda *a: torch.cat(theirs(*a), 1), leaf(2), leaf(3))
