"""The programs that wrote `fixtures/2c5d575/`, each with its matrix in plain torch.

Each folder of `fixtures/` is named after the commit of the release that wrote it, and is never written again.
To add one, run this file with that release installed:

    python -P tests/released.py tests/fixtures/COMMIT
"""

import json
import lzma
import pickle
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import structmat as sm


def values(n):
    """Positive numbers that every machine computes alike and float32 holds exactly."""
    return (torch.arange(n, dtype=torch.float64) * 7 % 23 + 1) / 8


def filled(shape, rows, cols, entries):
    return torch.zeros(shape, dtype=torch.float64).index_put((rows, cols), entries, accumulate=True)


def graph(theta):
    return filled((4, 4), EDGES[1], EDGES[0], theta)


def grid(theta, height=3, width=3):
    node = torch.arange(height * width).view(height, width)
    first = torch.cat([node[:, :-1].flatten(), node[:-1].flatten()])
    second = torch.cat([node[:, 1:].flatten(), node[1:].flatten()])
    upper = filled((height * width,) * 2, first, second, theta)
    return upper + upper.T


def triangle(theta, n=3):
    return filled((n, n), *torch.tril_indices(n, n), theta)


def circulant(theta):
    index = torch.arange(len(theta))
    return theta[(index - index[:, None]) % len(theta)]


def convolution(theta):
    images = torch.eye(40, dtype=theta.dtype).view(40, 2, 4, 5)
    return torch.conv2d(images, theta.view(3, 2, 2, 3), stride=(2, 1), padding=1).flatten(1).T


def wide_convolution(theta):
    """Each output sees 801 inputs, with zeros beyond the ends."""
    offset = torch.arange(1600) - torch.arange(1600)[:, None] + 400
    return theta[offset.clamp(0, 800)] * ((offset >= 0) & (offset <= 800))


def laplacian(W):
    return W.sum(1).diag() - W


EDGES = torch.tensor([[2, 0, 1, 1, 0, 3, 2], [0, 1, 2, 0, 2, 2, 3]])
FIXED = torch.tensor([[1.0, 0, -2], [0.5, 3, 0]], dtype=torch.float64)


def _tied(make, matrix, n):
    labels = torch.arange(n) % 5
    return lambda: make().tie(labels), lambda theta: matrix(theta[labels])


def _scaled(make, matrix, n):
    return lambda: make().scale(values(n) / 3), lambda theta: matrix(theta * (values(n) / 3))


def _frozen(make, matrix, n):
    mask = torch.arange(n) % 3 == 1
    constants = torch.full((n,), 0.3, dtype=torch.float64)
    return lambda: make().freeze(mask, 0.3), lambda theta: matrix(constants.masked_scatter(~mask, theta))


def _with_variants(sources):
    """Each source, its transpose, and its tied, scaled and frozen forms, as `(builder, θ → matrix)`."""
    table = {}
    for name, (make, matrix, n) in sources.items():
        table[name] = make, matrix
        table[f"transposed {name}"] = lambda make=make: make().T, lambda theta, matrix=matrix: matrix(theta).T
        for kind, derive in {"tied": _tied, "scaled": _scaled, "frozen": _frozen}.items():
            table[f"{kind} {name}"] = derive(make, matrix, n)
    return table


def _reflected(n):
    return [list(range(n))[::-1]]


def _folded(theta, n):
    index = torch.arange(n)
    return theta[torch.minimum(index, -index % n)]


PATTERNS = _with_variants(
    {
        "graph": (lambda: sm.graph(EDGES), graph, 7),
        "grid": (lambda: sm.grid((3, 3)), grid, 12),
        "triangle": (lambda: sm.triangular(3), triangle, 6),
        "circulant": (lambda: sm.circulant(7), circulant, 7),
        "convolution": (
            lambda: sm.convolution((4, 5), 2, 3, (2, 3), stride=(2, 1), padding=1),
            convolution,
            36,
        ),
        "kron": (lambda: sm.kron(sm.triangular(3), FIXED), lambda t: torch.kron(triangle(t), FIXED), 6),
        "kron, fixed first": (
            lambda: sm.kron(FIXED, sm.graph(EDGES)),
            lambda t: torch.kron(FIXED, graph(t)),
            7,
        ),
        "blocks": (
            lambda: sm.block_diag(sm.graph(EDGES), sm.triangular(3)),
            lambda t: torch.block_diag(graph(t[:7]), triangle(t[7:])),
            13,
        ),
    }
) | {
    "grid laplacian": (lambda: sm.grid((3, 3)).laplacian(), lambda t: laplacian(grid(t))),
    "grid orbits": (
        lambda: sm.grid((3, 3)).tie_orbits(sm.grid((3, 3)).symmetries()),
        lambda t: grid(t[[0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 1, 0]]),
    ),
    "circulant orbits": (
        lambda: sm.circulant(7).tie_orbits(_reflected(7)),
        lambda t: circulant(_folded(t, 7)),
    ),
    "convolution orbits": (
        lambda: sm.convolution(7, 1, 1, 3, padding=1).tie_orbits(_reflected(7)),
        lambda t: t[1] * torch.eye(7, dtype=t.dtype) + grid(t[0].expand(6), 1, 7),
    ),
}

#: These have over 2²⁰ terms, so a checkpoint has fingerprint 2, and a sum keeps its parts apart.
LARGE = _with_variants(
    {
        "large circulant": (lambda: sm.circulant(1030), circulant, 1030),
        "large convolution": (lambda: sm.convolution(1600, 1, 1, 801, padding=400), wide_convolution, 801),
        "large kron": (
            lambda: sm.kron(sm.circulant(33), torch.ones(32, 32)),
            lambda t: torch.kron(circulant(t), t.new_ones(32, 32)),
            33,
        ),
        "large parts": (
            lambda: sm.block_diag(sm.convolution(1600, 1, 1, 801, padding=400), sm.graph(EDGES)),
            lambda t: torch.block_diag(wide_convolution(t[:801]), graph(t[801:])),
            808,
        ),
    }
) | {
    "large orbits": (
        lambda: sm.circulant(1030).tie_orbits(_reflected(1030)),
        lambda t: circulant(_folded(t, 1030)),
    ),
}
#: The large patterns that are also stored whole. The others' terms would make large files.
LARGE_PICKLED = [name for name in LARGE if name.startswith(("large", "transposed")) and "orbits" not in name]
LARGE_STORED = ["large circulant", "large convolution", "tied large circulant"]
FILES = ["graph", "frozen grid", "tied convolution", "transposed kron", "scaled blocks", "grid orbits"]

SOURCES = {"grid": "grid", "graph": "graph", "constants": "frozen grid"}


def _other(n):
    return sm.Operator(sm.circulant(n), values(n))


def _eye(W):
    return torch.eye(len(W), dtype=W.dtype)


def _both_sides(M, degrees):
    return degrees.rsqrt()[:, None] * M * degrees.rsqrt()


#: `(operator → operator, matrix → matrix)`.
LAPLACIANS = {
    "L": (lambda W: W.laplacian(), laplacian),
    "sym": (lambda W: W.laplacian("sym"), lambda W: _both_sides(laplacian(W), W.sum(1))),
    "rw": (lambda W: W.laplacian("rw"), lambda W: laplacian(W) / W.sum(1, keepdim=True)),
    "2 L": (lambda W: 2 * W.laplacian(), lambda W: 2 * laplacian(W)),
    "L + I": (lambda W: W.laplacian().add_diagonal(0.5), lambda W: laplacian(W) + 0.5 * _eye(W)),
    "L + D": (
        lambda W: W.laplacian().add_diagonal(values(W.shape[0])),
        lambda W: laplacian(W) + values(len(W)).diag(),
    ),
    "L.T": (lambda W: W.laplacian().T, lambda W: laplacian(W).T),
    "L + A": (
        lambda W: W.laplacian() + _other(W.shape[0]),
        lambda W: laplacian(W) + circulant(values(len(W))),
    ),
}
DERIVED = LAPLACIANS | {
    "W": (lambda W: W, lambda W: W),
    "row": (lambda W: W.normalize("row"), lambda W: W / W.sum(1, keepdim=True)),
    "both sides": (lambda W: W.normalize("sym"), lambda W: _both_sides(W, W.sum(1))),
    "square": (lambda W: W @ W.T, lambda W: W @ W.T),
    "prepared": (lambda W: W.prepared(), lambda W: W),
}

#: `(source, derived operator, options of factorize)`.
FACTORISATIONS = {
    "definite": ("grid", "L + I", {}),
    "general": ("graph", "L + D", {"method": "direct"}),
    "iterative": ("constants", "L + D", {"method": "iterative"}),
    "fixed": ("grid", "L", {"fixed": torch.arange(9) % 4 == 0}),
    "nullspace": ("grid", "L", {"nullspace": "constant"}),
}


def operator_of(name):
    pattern = (PATTERNS | LARGE)[name][0]()
    return sm.Operator(pattern, values(pattern.n_params))


def matrix_of(name, n_params):
    return (PATTERNS | LARGE)[name][1](values(n_params))


def derived_operator(source, kind):
    return DERIVED[kind][0](operator_of(SOURCES[source]))


def derived_matrix(source, kind):
    return DERIVED[kind][1](matrix_of(SOURCES[source], operator_of(SOURCES[source]).pattern.n_params))


def _trained(layer):
    """One step, which moves a Laplacian's diagonal apart from its edges."""
    x = values(3 * layer.in_features).view(3, -1)
    (layer(x) - x.flip(1)).square().mean().backward()
    torch.optim.SGD(layer.parameters(), lr=0.02).step()
    layer.zero_grad()
    return layer


def _from_terms(layer):
    rows, cols, params, coefs = layer.pattern.terms
    theta = torch.cat([next(layer.parameters()).detach(), torch.ones(1)])
    return filled(layer.pattern.shape, rows, cols, theta[params] * coefs)


def _save_states(layers, path):
    """All in one file, with each layer's name in front of its keys."""
    save_file(
        torch.nn.ModuleDict({name.replace(".", ""): layer for name, layer in layers.items()}).state_dict(),
        path,
    )
    path.with_name(path.name + ".xz").write_bytes(lzma.compress(path.read_bytes()))
    path.unlink()


def write(folder):
    def dump(name, item):
        (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(item)))

    def layer_of(W, **options):
        return sm.nn.Linear.from_operator(W, **options)

    operators = {name: operator_of(name) for name in PATTERNS | LARGE}
    derived = {(source, kind): derived_operator(source, kind) for source in SOURCES for kind in DERIVED}
    fingerprints = {name: W.pattern.fingerprint for name, W in operators.items()}
    (folder / "fingerprints.json").write_text(json.dumps(fingerprints, indent=1) + "\n")
    for name in FILES:
        sm.write(folder / f"{name.replace(' ', '_')}.safetensors", operators[name])
    dump("patterns", {name: operators[name].pattern for name in [*PATTERNS, *LARGE_PICKLED]})
    dump("operators", derived)
    dump(
        "factorisations",
        {
            name: sm.linalg.factorize(derived[s, k], **options)
            for name, (s, k, options) in FACTORISATIONS.items()
        },
    )
    _save_states({name: layer_of(W) for name, W in operators.items()}, folder / "layers.safetensors")
    stored = {name: layer_of(operators[name], store_pattern=True) for name in [*PATTERNS, *LARGE_STORED]}
    _save_states(stored, folder / "layers_with_patterns.safetensors")

    layers, trained = {}, {}
    for source in SOURCES:
        for kind in LAPLACIANS:
            W, name = derived[source, kind], f"{source} {kind}"
            layers[name], layers[f"trained {name}"] = layer_of(W), _trained(layer_of(W))
            layers[f"stored {name}"] = _trained(layer_of(W, store_pattern=True))
            trained[name] = _from_terms(layers[f"trained {name}"])
    _save_states(layers, folder / "laplacian_layers.safetensors")
    save_file(trained, folder / "trained_laplacian_matrices.safetensors")
    biased = layer_of(operators["tied convolution"], bias=True, dim=0, store_pattern=True)
    biased.bias.data.copy_(values(biased.out_features))
    dump("layers", {"biased": biased} | {name: layers[name] for name in layers if name.startswith("trained")})


if __name__ == "__main__":
    write(Path(sys.argv[1]))
