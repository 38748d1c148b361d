"""What every rank checks of `sm.distributed`, against dense torch in its own process.

All ranks seed alike, so each can make the whole problem and compare its own rows.
"""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.linalg import LinAlgError

import structmat as sm
from structmat.distributed import shard
from structmat.linalg import solve
from structmat.pattern.terms import Runs
from tests.helpers import PATTERNS, close, dense, leaf, pattern_named


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def scattered(pattern):
    return torch.randint(size(), pattern.shape[:1])


def partitions(pattern):
    """Blocks, a scattered partition, and one that leaves all ranks but the last without nodes."""
    return [None, scattered(pattern), [size() - 1] * pattern.shape[0]]


def mine(whole, index, dim=-1):
    return whole.detach().index_select(dim, index).requires_grad_(whole.requires_grad)


def weights(pattern, *batch):
    return (0.2 + torch.rand(*batch, pattern.n_params, dtype=torch.float64)).requires_grad_()


def mixed():
    """Ties across ranks, constants, repeated entries, empty rows and an unused parameter."""
    rng = np.random.default_rng(1)
    rows, cols, params = rng.integers(8, size=40), rng.integers(9, size=40), rng.integers(-1, 11, size=40)
    return sm.Pattern(9, rows, cols, params, rng.normal(size=40), n_params=12)


def laplacian(matrix):
    return matrix.sum(-1).diag_embed() - matrix


def compare(part, pattern, ours, theirs, theta, x, *scalars, dim=-1, tolerance=None):
    """`ours(W, x, *scalars)` on this rank and `theirs(matrix, ...)` agree in value and in every gradient."""
    local = [
        mine(theta, part.params),
        mine(x, part.nodes, dim),
        *(s.detach().requires_grad_() for s in scalars),
    ]
    y, want = ours(part.operator(local[0]), *local[1:]), theirs(dense(pattern, theta), x, *scalars)
    close(part.gather_nodes(y, dim=dim), want, tolerance)
    g = torch.randn_like(want)
    found = torch.autograd.grad(y, local, mine(g, part.nodes, dim))
    wanted = torch.autograd.grad(want, (theta, x, *scalars), g, materialize_grads=True)
    whole = part.gather_params(found[0])
    assert torch.equal(whole[..., part.params], found[0]), "the copies' gradients differ"
    close((whole, part.gather_nodes(found[1], dim=dim), *found[2:]), wanted, tolerance)


def matmul(W, x):
    return W @ x


def check_every_kind_of_pattern():
    names = [name for name in PATTERNS if len(set(pattern_named(name).shape)) == 1]
    assert len(names) > 20
    for number, pattern in enumerate([mixed(), sm.grid(0), *map(pattern_named, names)]):
        n = pattern.shape[0]
        if n > 1300:
            continue
        owners = scattered(pattern) if number % 2 else None
        for given in (owners, None) if n < 200 and number % 2 else (owners,):
            part = shard(pattern, owners=given)
            rows, _, params, _ = pattern.terms
            assert torch.equal(part.params, params[torch.isin(rows, part.nodes) & (params >= 0)].unique())
            assert (part.n_nodes, part.n_params) == (len(part.nodes), len(part.params))
            assert given is None or torch.equal(part.nodes, (given == rank()).nonzero()[:, 0])
            compare(part, pattern, matmul, matmul, leaf(pattern.n_params), leaf(n))


def check_shapes_dtypes_and_backends():
    pattern = mixed()
    for owners in partitions(pattern):
        part = shard(pattern, owners=owners)
        for batch, shape in [((), (2, 9, 3)), ((2,), (9, 3)), ((3,), (2, 1, 9, 2)), ((2, 1), (3, 9, 1))]:
            compare(part, pattern, matmul, matmul, leaf(*batch, 12), leaf(*shape), dim=-2)
        for batch, shape in [((), (2, 3, 9)), ((2,), (9,)), ((1, 3), (2, 3, 9)), ((), (0, 9))]:
            theta, x = leaf(*batch, 12), leaf(*shape)
            compare(
                part, pattern, lambda W, x: W.matvec(x), lambda A, x: (A @ x[..., None])[..., 0], theta, x
            )
        compare(part, pattern, matmul, matmul, *(leaf(n, dtype=torch.complex128) for n in (12, 9)))
        theta, x = torch.randn(12), torch.randn(9)
        want = dense(pattern, theta) @ x
        W = part.operator(theta[part.params], backend="scatter")
        assert W.backend == "scatter" and W.shape == (9, 9)
        close(part.gather_nodes(W @ x[part.nodes]), want)
        with torch.autocast("cpu", torch.bfloat16):
            close(part.gather_nodes(W @ x[part.nodes]), want.bfloat16(), 0.05)
        with torch.inference_mode():
            close(part.gather_nodes(W.laplacian() @ x[part.nodes]), laplacian(dense(pattern, theta)) @ x)


def check_blocks_are_balanced_and_stay_in_runs():
    skewed = sm.graph([(j, i) for i in range(60) for j in range(i)] + [(0, 1)] * 900, duplicates="keep")
    for pattern in (sm.triangular(60), skewed, sm.grid((9, 11)).laplacian()):
        part, entries = shard(pattern), (dense(pattern, weights(pattern)) != 0).sum(1)
        owners = part.gather_nodes(torch.full((part.n_nodes,), rank()))
        assert (owners.diff() >= 0).all()
        assert abs(entries[part.nodes].sum() - pattern.nnz / size()) <= entries.max()

    grid, listed, sizes = sm.grid((96, 64, 64), periodic=(True, False, False)), Runs.listed, [0]
    with mock.patch.object(Runs, "listed", lambda runs: sizes.append(runs.n_terms) or listed(runs)):
        for owners in (None, torch.arange(grid.shape[0]) // 64**2 % size()):
            part = shard(grid, owners=owners)
            assert part.n_nodes == grid.shape[0] // size()
        part = shard(grid)
        theta = torch.ones(part.n_params, requires_grad=True)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
            y = part.operator(theta) @ torch.ones(part.n_nodes, requires_grad=True)
            y.sum().backward()
    assert max(sizes) < grid.nnz / 100 and y.max() == 6 and (theta.grad == 2).all()
    # Beside the agreements, two planes each of x, of its gradient and of θ's gradient.
    sent = [call.args[1].numel() for call in swap.call_args_list]
    assert [count for count in sent if count > 5 * size()] == [2 * 64**2] * 3 * (size() > 1)


def check_derived_operators():
    pattern = sm.graph([(0, 1), (1, 2), (2, 2), (3, 1), (4, 5), (5, 0), (1, 0), (2, 3), (0, 4)], n_nodes=7)
    pattern = pattern.freeze(torch.arange(9) == 1, 0.5)
    one_node_first = [0] + [size() - 1] * 6
    for owners in (*partitions(pattern), one_node_first):
        part, eye = shard(pattern, owners=owners), torch.eye(7, dtype=torch.float64)

        def normalised(A, power):
            d = A.sum(-1)
            safe = torch.where(d == 0, 1, d)
            return (
                (d != 0)[:, None]
                * safe[:, None] ** -power
                * laplacian(A)
                * (d != 0) ** (1 - power)
                / safe ** (1 - power)
            )

        for ours, theirs, *scalars in [
            (lambda W, x: W.degree() * x, lambda A, x: A.sum(-1) * x),
            (lambda W, x: W.laplacian() @ x, lambda A, x: laplacian(A) @ x),
            (lambda W, x: W.laplacian("rw") @ x, lambda A, x: normalised(A, 1) @ x),
            (lambda W, x: W.laplacian("sym") @ x, lambda A, x: normalised(A, 0.5) @ x),
            (lambda W, x: (-W / 4).add_diagonal(x).laplacian() @ x, lambda A, x: laplacian(-A / 4) @ x),
            (lambda W, x: (np.float32(2) * W).add_diagonal(x) @ x, lambda A, x: 2 * A @ x + x * x),
            (
                lambda W, x, a, d: (a * W.laplacian()).add_diagonal(d) @ x,
                lambda A, x, a, d, eye=eye: (a * laplacian(A) + d[..., None] * eye) @ x,
                leaf(2, 1, 1),
                leaf(2, 1),
            ),
            (lambda W, x, a: W.add_diagonal(a) / a @ x, lambda A, x, a: A @ x / a + x, leaf()),
        ]:
            compare(part, pattern, ours, theirs, weights(pattern), leaf(7), *scalars)
    theta = torch.ones(part.n_params)
    W = part.operator(theta)
    L = W.laplacian()
    assert (1j * W).dtype == torch.complex64 and W.add_diagonal(
        torch.ones(part.n_nodes).double()
    ).dtype == torch.float64
    with torch.no_grad():
        frozen = part.operator(theta.clone().requires_grad_()).laplacian()
    assert not frozen.degree().requires_grad
    before = W.degree()
    theta += rank() == size() - 1
    assert (W.degree() >= before).all()
    with pytest.raises(RuntimeError, match="stale"):
        L.degree()


def check_higher_derivatives_and_transforms():
    pattern = sm.grid((2, 3)).freeze(torch.arange(7) == 2, 0.5)
    part, theta, x = shard(pattern, owners=scattered(pattern)), weights(pattern).detach(), leaf(6).detach()
    params, nodes, eye = part.params, part.nodes, torch.eye(6, dtype=torch.float64)
    for ours, theirs in [
        (lambda W, x: W @ (W.laplacian() @ x), lambda A, x: A @ laplacian(A) @ x),
        (
            lambda W, x: solve(W.laplacian("sym").add_diagonal(1.0), x, rtol=1e-13),
            lambda A, x: torch.linalg.solve(2 * eye - A / (A.sum(0) * A.sum(1)[:, None]).sqrt(), x),
        ),
    ]:

        def local(t, x, ours=ours):
            return ours(part.operator(t), x).sin()

        def whole(t, x, theirs=theirs):
            return theirs(dense(pattern, t), x).sin()

        v, w = torch.randn_like(theta), torch.randn_like(x)
        inputs = theta[params].requires_grad_(), x[nodes].requires_grad_()
        first = torch.autograd.grad(local(*inputs).sum(), inputs, create_graph=True)
        second = torch.autograd.grad(first, inputs, (v[params], w[nodes]))
        want = torch.autograd.functional.hvp(lambda t, x: whole(t, x).sum(), (theta, x), (v, w))[1]
        close((part.gather_params(second[0]), part.gather_nodes(second[1])), want, 1e-9)

        def gathered(t, local=local):
            return part.gather_nodes(local(t[params], x[nodes]))

        close(jacfwd(jacfwd(gathered))(theta), jacrev(jacrev(whole))(theta, x), 1e-9)
        slope = grad(lambda t, x: local(t, x).sum())
        close(
            part.gather_params(jvp(slope, (theta[params], x[nodes]), (v[params], w[nodes]))[1]), want[0], 1e-9
        )
        thetas = weights(pattern, 3).detach()
        each = vmap(grad(lambda t: local(t, x[nodes]).sum()))(thetas[:, params])
        close(part.gather_params(each), vmap(grad(lambda t: whole(t, x).sum()))(thetas), 1e-9)


def check_gathers():
    pattern = sm.grid((3, 4))
    for owners in partitions(pattern):
        part = shard(pattern, owners=owners)
        x, theta = leaf(5, 12, 17), leaf(2, 17)
        assert torch.equal(part.gather_nodes(x[:, part.nodes]), x)
        assert torch.equal(part.gather_nodes(x[:, part.nodes].mT > 0), x.mT > 0)
        assert torch.equal(part.gather_nodes(x.transpose(0, 1)[part.nodes], dim=0), x.transpose(0, 1))
        assert torch.equal(part.gather_params(part.params), torch.arange(17))
        for gather, whole, index in [
            (part.gather_nodes, x[0, :, 0], part.nodes),
            (part.gather_params, theta, part.params),
        ]:
            local = mine(whole, index)
            ((rank() + 1) * gather(local).square().sum()).backward()
            close(local.grad, size() * (size() + 1) * local.detach())
    part = shard(pattern)
    if size() > 1:
        with pytest.raises(ValueError, match="different copies"):
            part.gather_params(torch.full((part.n_params,), float(rank())))
    assert copy.deepcopy(part) is part and f"rank={rank()} of {size()}" in repr(part)
    with pytest.raises(TypeError, match="gather_params"):
        pickle.dumps(part)


def dense_solve(matrix, b, fixed):
    return torch.linalg.solve(torch.where(fixed[..., None], torch.eye(fixed.shape[-1]), matrix), b)


def check_solves():
    pattern = sm.grid((5, 4))
    fixed, eye = torch.arange(20) % 9 == 0, torch.eye(20, dtype=torch.float64)
    masks = torch.stack([fixed, fixed.roll(1)])
    for owners, kind in zip(partitions(pattern), ("auto", "laplacian", "jacobi"), strict=True):
        part = shard(pattern, owners=owners)
        nodes, options = part.nodes, {"rtol": 1e-12, "preconditioner": kind}
        for ours, theirs, batch, shape, dim, *scalars in [
            (
                lambda W, b, a: solve((a.exp() * W.laplacian()).add_diagonal(a.square()), b, **options),  # noqa: B023
                lambda A, b, a: torch.linalg.solve(a.exp() * laplacian(A) + a.square() * eye, b),
                *((), (20,), -1, leaf()),
            ),
            (
                lambda W, b: solve(W.laplacian(), b, fixed=fixed[nodes], **options),  # noqa: B023
                lambda A, b: dense_solve(laplacian(A), b, fixed),
                *((2,), (3, 1, 20, 2), -2),
            ),
            (
                lambda W, b: solve(W.laplacian(), b, fixed=masks[:, nodes], dim=-1, **options),  # noqa: B023
                lambda A, b: dense_solve(laplacian(A), b[..., None], masks)[..., 0],
                *((), (20,), -1),
            ),
        ]:
            theta = weights(pattern, *batch)
            compare(part, pattern, ours, theirs, theta, leaf(*shape), *scalars, dim=dim, tolerance=1e-9)
    # Positive entries off the diagonal, in float32.
    part, theta, b = shard(pattern), leaf(31, dtype=torch.float32), leaf(20, dtype=torch.float32)
    ours, theirs = (
        lambda W, b: solve(W.add_diagonal(6), b),
        lambda A, b: torch.linalg.solve(A + 6 * eye.float(), b),
    )
    compare(part, pattern, ours, theirs, theta, b)
    W, b = part.operator(theta.detach()[part.params]).add_diagonal(6), b.detach()[part.nodes]
    x = solve(W, b)
    close(solve(W, b, x0=x, rtol=1e-5, maxiter=0), x)
    close(solve(W, 1e-30 * b) * 1e30, x)
    assert not solve(W, 0 * b).any() and solve(W, b.new_zeros(len(b), 0)).shape == (len(b), 0)


def check_weak_edges_are_solved_right():
    """A strong island across the cuts hangs on by 1e-10, so a wrong value there leaves no residual."""
    pattern, island = sm.grid((12, 5)), torch.zeros(12, 5, dtype=torch.bool)
    island[2:10, 1:4] = True
    rows, cols = pattern.endpoints()
    theta = (
        weights(pattern).detach() * torch.where(island.flatten()[rows] ^ island.flatten()[cols], 1e-10, 1)
    ).float()
    fixed, b = torch.arange(60) % 59 == 0, (torch.arange(60) == 0).double()
    want = dense_solve(laplacian(dense(pattern, theta.double())), b, fixed)
    part = shard(pattern)
    for dtype, kind in [(torch.float32, "auto"), (torch.float64, "auto"), (torch.float32, "jacobi")]:
        L = part.operator(theta[part.params].to(dtype)).laplacian()
        x, info = solve(
            L, b[part.nodes].to(dtype), fixed=fixed[part.nodes], preconditioner=kind, return_info=True
        )
        close(part.gather_nodes(x).double(), want, 1e-4)
        assert x.dtype == dtype and info.method == "cg" and info.iterations > 0 and info.residual <= 1e-6


def check_islands_across_the_cuts_cost_few_iterations():
    """Each column of the image hangs on by its own weak weight. Uncorrected, that takes thousands."""
    pattern = sm.grid((6, 60))
    rows, cols = pattern.endpoints()
    theta = torch.where(rows % 60 == cols % 60, 1, 1e-12).double()
    part, leaks = shard(pattern), torch.logspace(-9, -3, 60, dtype=torch.float64).repeat(6)
    W = part.operator(theta[part.params]).laplacian().add_diagonal(leaks[part.nodes])
    x, info = solve(W, leaks[part.nodes], return_info=True)
    close(x, torch.ones_like(x), 1e-6)
    assert info.iterations < 50, info


def check_single_precision_is_as_in_one_process():
    """Tiny degrees, and a shift far below the rounding of large ones."""
    pattern, b = sm.grid((5, 3)), torch.rand(15)
    theta = torch.rand(pattern.n_params) + 0.5
    at_outlier = torch.stack(pattern.endpoints()).eq(7).any(0)
    for owners in partitions(pattern):
        part = shard(pattern, owners=owners)
        for f, scales in [
            (lambda W, b: W.laplacian("rw") @ b, torch.where(at_outlier, 1e-22, 1)),
            (lambda W, b: W.laplacian("sym") @ b, torch.where(at_outlier, 1e-22, 1)),
            (lambda W, b: solve(W.laplacian().add_diagonal(0.25), b), 3e3),
            (lambda W, b: solve(W.laplacian("sym").add_diagonal(2**-15), b), 1),
        ]:
            whole = theta.double().requires_grad_()
            local = theta[part.params].requires_grad_()
            factors = torch.ones_like(theta) * scales
            want = f(sm.Operator(pattern, (whole.float() * factors).double()), b.double())
            y = f(part.operator(local * factors[part.params]), b[part.nodes])
            found = part.gather_params(torch.autograd.grad(y, local, b[part.nodes])[0])
            for got, right in [(part.gather_nodes(y), want), (found, *torch.autograd.grad(want, whole, b))]:
                assert (got - right).norm() <= 1e-5 * right.norm()


def check_solves_on_ranks_without_nodes():
    pattern = sm.grid((3, 4))
    part, theta = shard(pattern, owners=partitions(pattern)[2]), weights(pattern)
    centre, b = torch.eye(12, dtype=torch.float64) - 1 / 12, leaf(12).detach()
    compare(
        part,
        pattern,
        lambda W, b: solve(W.laplacian(), b, nullspace="constant"),
        lambda A, b: centre @ torch.linalg.solve(laplacian(A) + 1, centre @ b),
        *(theta, (centre @ b).requires_grad_()),
        tolerance=1e-8,
    )
    L, b = part.operator(theta.detach()[part.params]).laplacian(), b[part.nodes]
    info = solve(L, b, fixed=(part.nodes == 0).tolist(), return_info=True)[1]
    assert info.method == "cg" and info.iterations > 0
    with pytest.raises(LinAlgError, match="component of node 0, of size 12"):
        solve(L, b)


def check_null_space_and_own_preconditioner():
    pattern = sm.block_diag(sm.grid(2), sm.grid((3, 3)), sm.grid(1), sm.grid(3))
    means = torch.block_diag(*(torch.ones(n, n).double() / n for n in (2, 9, 1, 3)))
    part, theta = shard(pattern), weights(pattern)
    b = ((torch.eye(15) - means) @ leaf(15, 2)).detach().requires_grad_()
    compare(
        part,
        pattern,
        lambda W, b: solve(W.laplacian(), b, nullspace="constant"),
        lambda A, b: (torch.linalg.inv(laplacian(A) + means) - means) @ b,
        *(theta, b),
        dim=-2,
        tolerance=1e-8,
    )
    L, b = part.operator(theta.detach()[part.params]).laplacian(), b.detach()[part.nodes]
    with pytest.raises(ValueError, match="sum to zero on each"):
        solve(L, b + (part.nodes == 3)[:, None], nullspace="constant")
    with pytest.raises(ValueError, match="needs a Laplacian"):
        solve(L.add_diagonal(0.1), b, nullspace="constant")
    seed = (part.nodes == 4).double()
    close(part.gather_nodes(solve(L, seed, fixed=seed > 0, nullspace="constant")), 9 * means[4], 1e-8)

    W, shapes = L.add_diagonal(4), set()
    close(W.matvec(solve(W, b.T, dim=-1, preconditioner=lambda r: shapes.add(r.shape) or r / 5)), b.T, 1e-9)
    assert shapes == {b.T.shape}
    with pytest.raises(ValueError, match="must return"):
        solve(W, b, preconditioner=lambda r: None if rank() == size() - 1 else r)


def check_solves_that_fail():
    pattern = sm.block_diag(sm.grid((3, 3)), sm.grid(4))
    part = shard(pattern, owners=scattered(pattern) if size() == 1 else torch.arange(13) % size())
    W, b = part.operator(weights(pattern).detach()[part.params]), torch.ones(part.n_nodes).double()
    L, last = W.laplacian(), rank() == size() - 1
    for error, match, call in [
        (LinAlgError, "component of node 9", lambda: solve(L, 0 * b, fixed=part.nodes == 0)),
        (LinAlgError, "not symmetric", lambda: solve(W.laplacian("rw").add_diagonal(1), b)),
        (LinAlgError, "positive definite", lambda: solve(L.add_diagonal(-0.1), b)),
        (LinAlgError, "positive definite", lambda: solve(-L.add_diagonal(1), b)),
        (LinAlgError, "positive definite", lambda: solve(W, b)),
        (LinAlgError, "did not converge", lambda: solve(L.add_diagonal(1e-3), b, maxiter=0)),
        (ValueError, "b must be finite", lambda: solve(L.add_diagonal(1), b / (not last))),
        (ValueError, "method", lambda: solve(L, b, method="direct" if last else "cg")),
        (ValueError, "fixed has shape", lambda: solve(L, b, fixed=torch.ones(len(b) + last, dtype=bool))),
        (TypeError, "float32 or float64", lambda: solve(1j * L, b)),
    ]:
        with pytest.raises(error, match=match):
            call()
    close(solve(L.add_diagonal(2), b), b / 2, 1e-9)


def check_one_ranks_bad_input_raises_on_all():
    pattern, last = sm.grid((4, 6)), rank() == size() - 1
    part = shard(pattern)
    theta, x = torch.ones(part.n_params), torch.ones(part.n_nodes)
    W = part.operator(theta)
    for error, match, call in [
        (TypeError, "needs a Pattern", lambda: shard("grid" if last else pattern)),
        (ValueError, "square", lambda: shard(sm.toeplitz((2, 2 + last)))),
        (ValueError, "owners has", lambda: shard(pattern, owners=[0] * (24 + last))),
        (ValueError, "owners must lie", lambda: shard(pattern, owners=[size() * last] * 24)),
        (TypeError, "integers", lambda: shard(pattern, owners=[0.5 if last else 0] * 24)),
        (ValueError, r"part\.params", lambda: part.operator(theta[last:])),
        (ValueError, r"part\.params", lambda: part.gather_params(theta[last:])),
        (ValueError, r"part\.nodes", lambda: W @ x[last:]),
        (ValueError, r"part\.nodes", lambda: part.gather_nodes(x[last:])),
        (ValueError, r"part\.nodes", lambda: W.add_diagonal(x[last:])),
        (TypeError, "dtype", lambda: W.matvec(x.double() if last else x)),
        (ValueError, "one number per matrix", lambda: W * (x if last else 2)),
        (ValueError, "negative degree", lambda: part.operator(theta * (1 - 2 * last)).laplacian("sym")),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert part.gather_nodes(W @ x).sum() == pattern.nnz


def check_ranks_that_differ_all_raise():
    pattern, last = sm.grid((4, 6)), rank() == size() - 1
    part, other = shard(pattern), shard(sm.grid((6, 4)))
    theta, x = torch.ones(part.n_params, requires_grad=True), torch.ones(part.n_nodes)
    W = part.operator(theta)
    results = W @ x, W @ x
    for call in [
        lambda: shard(sm.grid((4, 6 + last))),
        lambda: shard(sm.grid((6, 4) if last else (4, 6))),
        lambda: shard(pattern.scale(1.0 + last)),
        lambda: shard(pattern.with_labels([*range(23), 23 + last])),
        lambda: shard(pattern, owners=[0] * 23 + [int(last)]),
        lambda: shard(pattern, owners=[0] * 24 if last else None),
        lambda: other.operator(torch.ones(other.n_params)) if last else part.operator(theta),
        lambda: W @ x[:, None].expand(-1, 2 + last),
        lambda: W @ x.clone().requires_grad_(last),
        lambda: W * float(last),
        lambda: W.add_diagonal(x if last else 1.0),
        lambda: results[last].sum().backward(),
        lambda: solve(W, x, rtol=1e-3 if last else None),
        lambda: solve(W.add_diagonal(9), x.clone().requires_grad_(last)),
        lambda: part.operator(theta.detach().requires_grad_(last)) @ x,
        lambda: part.gather_nodes(x) if last else W @ x,
    ]:
        with pytest.raises(ValueError, match="differ"):
            call()
    # The same pattern, stored in another way, is no difference.
    same = shard(sm.Pattern(24, *(field.flip(0) for field in pattern.terms)) if last else pattern)
    compare(same, pattern, matmul, matmul, leaf(pattern.n_params), leaf(24))


def train(part, state, x, steps):
    """Adam from a checkpoint of whole tensors, to the next one."""
    theta = state["theta"][part.params].requires_grad_()
    optimiser = torch.optim.Adam([theta], 0.05)
    moments = {name: state[name][part.params] for name in ("exp_avg", "exp_avg_sq")}
    optimiser.state[theta] = {"step": state["step"].clone(), **moments}
    for _ in range(steps):
        optimiser.zero_grad()
        (part.operator(theta) @ x[part.nodes] - 1).square().sum().backward()
        optimiser.step()
    whole = {name: part.gather_params(value) for name, value in {"theta": theta.detach(), **moments}.items()}
    return {"step": optimiser.state[theta]["step"], **whole}


def check_checkpoint_moves_from_two_ranks_to_three_and_one():
    pattern = sm.grid((5, 6))
    theta, x = weights(pattern), leaf(30).detach()
    state = {"theta": theta.detach().clone(), "step": torch.tensor(0.0)}
    state |= {name: torch.zeros_like(theta) for name in ("exp_avg", "exp_avg_sq")}
    optimiser = torch.optim.Adam([theta], 0.05)
    for _ in range(6):
        optimiser.zero_grad()
        (dense(pattern, theta) @ x - 1).square().sum().backward()
        optimiser.step()
    pair, saved = dist.new_group([1, 2]), [None]
    if rank():
        saved = [train(shard(pattern, group=pair), state, x, 3)]
    else:
        with pytest.raises(ValueError, match="belongs"):
            shard(pattern, group=pair)
    dist.broadcast_object_list(saved, 2)
    for group in (None, dist.new_subgroups(1)[0]):
        close(train(shard(pattern, group=group), saved[0], x, 3)["theta"], theta.detach())


CHECKS = {
    name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")
}
