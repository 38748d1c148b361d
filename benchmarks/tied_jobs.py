"""Dense layers that are tied by a symmetry, against θ indexed into a dense weight for `F.linear`."""

from functools import partial

import torch
import torch.nn.functional as F

import structmat as sm

from .jobs import main, normal, steps


def mirror(n):
    """Neighbours swap, and every other pair changes its sign."""
    nodes = torch.arange(n)
    return [torch.eye(n)[nodes ^ 1] * (1 - 2 * (nodes // 2 % 2))]


def quarter_turn(n):
    """Four features per field."""
    return [torch.arange(n).view(-1, 4).roll(1, 1).flatten()]


def indexed(pattern, theta):
    """The matrix of a full pattern as a function, with a factor only if it has signs."""
    index = pattern.index_map().flatten().to(theta.device)
    signs = sm.Operator(pattern, torch.ones(pattern.n_params)).to_dense().flatten().to(theta.detach())
    if (signs == 1).all():
        return lambda: theta.index_select(0, index).view(pattern.shape)
    return lambda: (theta.index_select(0, index) * signs).view(pattern.shape)


def tied_layer(group, n, batch, device, dtype, toy):
    """An equivariant n × n layer with an equivariant bias."""
    n, batch = (8, 2) if toy else (n, batch)
    generators = group(n)
    weight = sm.dense(n).tie_orbits(generators)
    bias = sm.dense((n, 1)).tie_orbits(generators, cols=[[0]] * len(generators))
    layer, x = sm.nn.Linear(weight, bias).to(device, dtype), normal(device, dtype, batch, n)
    W, b = indexed(weight, layer.theta), indexed(bias, layer.bias)
    ways = {"indexed weight": lambda: F.linear(x, W(), b().view(n)), "structmat": lambda: layer(x)}
    return steps(ways, x, layer.theta, layer.bias)


JOBS = {
    f"{name}-{n}x{batch}": partial(tied_layer, group, n, batch)
    for name, group, sizes in (
        ("mirror", mirror, [(64, 1), (256, 32), (2048, 1), (2048, 1024)]),
        ("turn", quarter_turn, [(64, 1024), (512, 32)]),
    )
    for n, batch in sizes
}

if __name__ == "__main__":
    main(JOBS, __doc__)
