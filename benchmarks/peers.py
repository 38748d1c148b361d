"""The ways in which an expert would write a workload without structmat.

Each maker returns `f(theta, x)`, or `None` where its way does not apply or would not fit in memory. One
that needs another package raises `ModuleNotFoundError` without it.
"""

import copy
import functools
import math

import torch
import torch.nn.functional as F


class Entries:
    """The pattern's entries in row-major order, on a device, and their values from θ."""

    def __init__(self, pattern, device):
        self.n_params = pattern.n_params
        self._sort(pattern.shape, *(t.to(device) for t in pattern.terms[:3]))

    def _sort(self, shape, rows, cols, params):
        order = (rows * shape[1] + cols).argsort()
        self.shape, self.rows, self.cols, self.params = shape, rows[order], cols[order], params[order]
        self.in_order = torch.equal(self.params, torch.arange(self.n_params, device=rows.device))
        self.starts = torch.searchsorted(self.rows, torch.arange(shape[0] + 1, device=rows.device))
        self.int32 = self.starts.int(), self.cols.int()

    @functools.cached_property
    def transposed(self):
        other = copy.copy(self)
        other._sort(self.shape[::-1], self.cols, self.rows, self.params)
        return other

    def values(self, theta):
        return theta if self.in_order else theta.index_select(-1, self.params)

    def csr(self, theta):
        return torch.sparse_csr_tensor(*self.int32, self.values(theta), self.shape, check_invariants=False)


def on_columns(work, f):
    """Adapt a function of `(nodes, features)` data to the workload's layout."""
    return (lambda theta, x: f(theta, x.T.contiguous()).T) if work.nodes_last else f


def gathers_fit(work, entries):
    return len(entries.rows) * math.prod(work.x_shape) / entries.shape[1] < (
        2e9 if entries.rows.is_cuda else 2e8
    )


def dense_fits(work, entries):
    return not work.theta_batch and math.prod(entries.shape) <= (3e8 if entries.rows.is_cuda else 4e7)


def gather_scatter(work, entries):
    def f(theta, x):
        axis, values = (-1, entries.values(theta)) if work.nodes_last else (0, entries.values(theta)[:, None])
        messages = values * x.index_select(axis, entries.cols)
        shape = list(messages.shape)
        shape[axis] = entries.shape[0]
        return messages.new_zeros(shape).index_add_(axis, entries.rows, messages)

    return f if gathers_fit(work, entries) else None


def slices(work, entries):
    if work.image is None:
        return None

    def window(offset):
        """The pixels with a neighbour at `offset`, and the padding that restores the image around them."""
        margins = [(max(0, -step), max(0, step)) for step in offset]
        index = [slice(a, size - b) for (a, b), size in zip(margins, work.image, strict=True)]
        return (..., *index), [side for pair in reversed(margins) for side in pair]

    offsets = work.pattern.offsets
    windows = [(window(offset), window([-step for step in offset])) for offset in offsets]
    shapes = [[size - abs(step) for size, step in zip(work.image, offset, strict=True)] for offset in offsets]
    counts = [math.prod(shape) for shape in shapes]

    def f(theta, x):
        pixels, parts = x.unflatten(-1, work.image), []
        for weights, shape, (here, there) in zip(theta.split(counts, -1), shapes, windows, strict=True):
            weights = weights.unflatten(-1, shape)
            parts += [F.pad(weights * pixels[there[0]], here[1]), F.pad(weights * pixels[here[0]], there[1])]
        return sum(parts[1:], parts[0]).flatten(-len(work.image))

    return f


def compiled(peer):
    """The same tensor code under `torch.compile`."""

    def make(work, entries):
        f = peer(work, entries)
        return f and torch.compile(f, dynamic=False)  # it keeps f's attributes

    return make


def csr(work, entries):
    """MKL or cuSPARSE through torch, with a stored transpose and a backward pass that stays sparse."""
    if work.theta_batch:
        return None
    transposed = entries.transposed

    def multiply(matrix, x):
        return matrix.mv(x.squeeze(1)).unsqueeze(1) if x.shape[1] == 1 else matrix @ x

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, theta, x):
            ctx.save_for_backward(theta, x)
            ctx.matrix = entries.csr(theta)
            return multiply(ctx.matrix, x)

        @staticmethod
        def backward(ctx, g):
            (theta, x), g = ctx.saved_tensors, g.contiguous()
            wide = torch.promote_types(x.dtype, torch.float32)  # torch samples no product in half precision
            dtheta = torch.sparse.sampled_addmm(
                ctx.matrix.to(wide), g.to(wide), x.to(wide).T, beta=0
            ).values()
            if not entries.in_order:
                dtheta = dtheta.new_zeros(theta.shape).index_add_(0, entries.params, dtheta)
            return dtheta.to(theta.dtype), multiply(transposed.csr(theta), g)

    return on_columns(work, Product.apply)


def dense_from_theta(work, entries):
    places = entries.rows * entries.shape[1] + entries.cols

    def f(theta, x):
        W = theta.new_zeros(math.prod(entries.shape)).index_copy_(0, places, entries.values(theta))
        return F.linear(x, W.view(entries.shape)) if work.nodes_last else W.view(entries.shape) @ x

    return f if dense_fits(work, entries) else None


def masked_dense(work, entries):
    """A full weight times a mask. It trains a dense weight of its own, which `own_weight` makes from θ."""
    if not dense_fits(work, entries):
        return None

    def own_weight(theta):
        weight = theta.new_zeros(entries.shape).index_put_(
            (entries.rows, entries.cols), entries.values(theta)
        )
        f.mask = torch.zeros_like(weight).index_put_((entries.rows, entries.cols), theta.new_ones(()))
        return weight

    def f(weight, x):
        return F.linear(x, weight * f.mask) if work.nodes_last else (weight * f.mask) @ x

    f.own_weight = own_weight
    return f


def torch_sparse(work, entries):
    if work.theta_batch:
        return None
    from torch_sparse import SparseTensor

    matrix = SparseTensor(
        entries.rows, entries.starts, entries.cols, sparse_sizes=entries.shape, is_sorted=True
    )
    matrix.fill_cache_()
    return on_columns(work, lambda theta, x: matrix.set_value(entries.values(theta), layout="coo") @ x)


def sparse_grad_utils(work, entries):
    if work.theta_batch or not gathers_fit(work, entries):
        return None
    from torchsparsegradutils import sparse_mm

    index = torch.stack([entries.rows, entries.cols])

    def f(theta, x):
        return sparse_mm(
            torch.sparse_coo_tensor(index, entries.values(theta), entries.shape, is_coalesced=True), x
        )

    return on_columns(work, f)


PEERS = {
    "gather and index_add": gather_scatter,
    "shifted slices": slices,
    "compiled slices": compiled(slices),
    "compiled gather": compiled(gather_scatter),
    "compiled masked dense": compiled(masked_dense),
    "CSR by hand": csr,
    "dense from theta": dense_from_theta,
    "masked dense": masked_dense,
    "torch-sparse": torch_sparse,
    "torchsparsegradutils": sparse_grad_utils,
}
