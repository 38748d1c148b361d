"""Whole jobs with their gradients, on structmat and as an expert would write them without it."""

import argparse
import warnings

import torch
import torch.nn.functional as F

import structmat as sm

from . import timing


def steps(ways, *leaves, eager=()):
    """Each way's step: its result, and the gradients of half its squared norm.

    Each peer also races under `torch.compile`, except those in `eager`, which are not plain tensor code.
    """
    peers = [name for name in ways if name not in ("structmat", *eager) and not name.startswith("compiled")]
    ways = {name: f for name, f in ways.items() if name != "structmat"} | {
        **{f"compiled {name}": torch.compile(ways[name], dynamic=False) for name in peers},
        "structmat": ways["structmat"],
    }

    def step(f):
        y = f()
        return y.detach(), *torch.autograd.grad(y, leaves, y.detach())

    return {name: lambda f=f: step(f) for name, f in ways.items()}


def normal(device, dtype, *shape, scale=1.0):
    return (scale * torch.randn(shape)).to(device, dtype).requires_grad_()


def hubs(n, count, device):
    """A directed graph whose sources follow a power law."""
    sources = torch.randperm(n)[(n * torch.rand(count) ** 3).long()]
    return torch.stack([sources, torch.randint(n, (count,))]).unique(dim=1).to(device)


def window_attention(device, dtype, toy):
    """4 heads of 64 features over 4,096 tokens, each attending to itself and the 64 before it."""
    n, window, width = (64, 8, 8) if toy else (4096, 64, 64)
    q, k, v = (normal(device, dtype, 4, n, width) for _ in range(3))
    band, token = sm.banded(n, window, 0), torch.arange(n, device=device).view(-1, window)
    keys = torch.cat([token - window, token], 1)[:, None]
    allowed = (keys >= 0) & (keys <= token[..., None]) & (keys >= token[..., None] - window)

    def with_previous(t):
        return torch.cat([t.roll(1, 1), t], 2)

    def chunks():
        a, b, c = (t.unflatten(1, (-1, window)) for t in (q, k, v))
        return F.scaled_dot_product_attention(a, with_previous(b), with_previous(c), allowed[None]).flatten(
            1, 2
        )

    def ours():
        return sm.Operator(band, band.dot(q, k) / width**0.5).normalize("softmax") @ v

    return steps({"chunked attention": chunks, "structmat": ours}, q, k, v)


def graph_attention(device, dtype, toy):
    """4 heads of 16 features on 50,000 nodes and 600,000 edges, in PyG's (nodes, heads, features)."""
    n = 60 if toy else 50_000
    q, k, v = (normal(device, dtype, n, 4, 16, scale=0.5) for _ in range(3))
    edges = hubs(n, 12 * n, device)
    graph, (sources, targets) = sm.graph(edges, n_nodes=n), edges

    def messages():
        weights = (q.index_select(0, targets) * k.index_select(0, sources)).sum(2).exp()
        weights = weights / weights.new_zeros(n, 4).index_add_(0, targets, weights).index_select(0, targets)
        return torch.zeros_like(v).index_add_(0, targets, weights.unsqueeze(2) * v.index_select(0, sources))

    def ours():
        A = sm.Operator(graph, graph.dot(q.transpose(0, 1), k.transpose(0, 1))).normalize("edge_softmax")
        return (A @ v.transpose(0, 1)).transpose(0, 1)

    return steps({"gather and index_add": messages, "structmat": ours}, q, k, v)


def neighbour_max(device, dtype, toy):
    """The maximum over neighbours of 64 features, on the same graph."""
    n = 60 if toy else 50_000
    x, edges = normal(device, dtype, n, 64), hubs(n, 12 * n, device)
    W = sm.Operator(sm.graph(edges, n_nodes=n), x.new_ones(edges.shape[1]))
    if x.is_cpu:  # torch has this reduction on the CPU alone
        matrix = W.to_sparse(torch.sparse_csr)
        peer = {"torch CSR": lambda: torch.sparse.mm(matrix, x, "amax")}
    else:
        rows = edges[1, :, None].expand(-1, 64)
        peer = {
            "scatter_reduce": lambda: torch.zeros_like(x).scatter_reduce(
                0, rows, x[edges[0]], "amax", include_self=False
            )
        }
    return steps({**peer, "structmat": lambda: W.reduce(x, "max")}, x, eager=["torch CSR"])


def new_graphs(device, dtype, toy, n=3000):
    """A three-layer GCN of 64 features on a batch of molecules, whose graph is built on every step."""
    n = 40 if toy else n
    x, weights = (
        torch.randn(n, 64).to(device, dtype),
        [normal(device, dtype, 64, 64, scale=1 / 8) for _ in range(3)],
    )
    atoms = torch.randint(n, (n * 11 // 10,))
    bonds = torch.stack([atoms, (atoms + torch.randint_like(atoms, 1, 6)) % n]).unique(dim=1)
    edges = torch.cat([bonds, bonds.flip(0)], 1).to(device)

    def layers(spread):
        h = x
        for weight in weights:
            h = spread(h @ weight).tanh()
        return h

    def with_loops():
        index = torch.cat([edges, torch.arange(n, device=device).repeat(2, 1)], 1)
        scale = x.new_zeros(n).index_add_(0, index[1], x.new_ones(index.shape[1])).rsqrt()
        return index, scale[index[0]] * scale[index[1]]

    def messages():
        (sources, targets), w = with_loops()
        return layers(
            lambda h: torch.zeros_like(h).index_add_(0, targets, h.index_select(0, sources) * w[:, None])
        )

    def csr():
        index, w = with_loops()
        return layers(torch.sparse_coo_tensor(index.flip(0), w, (n, n)).to_sparse_csr().matmul)

    def ours():
        W = sm.Operator(sm.graph(edges, n_nodes=n), x.new_ones(edges.shape[1]))
        return layers(W.add_diagonal(1.0).normalize("sym").__matmul__)

    ways = {"gather and index_add": messages, "torch CSR": csr, "structmat": ours}
    return steps(ways, *weights, eager=["torch CSR"])


def circulant(device, dtype, toy):
    """A circulant matrix of size 8,192 at batch 8."""
    n = 256 if toy else 8192
    pattern, theta, x = sm.circulant(n), normal(device, dtype, n), normal(device, dtype, 8, n)

    def fft():
        return torch.fft.irfft(torch.fft.rfft(theta.float()).conj() * torch.fft.rfft(x.float()), n).to(dtype)

    return steps({"torch.fft": fft, "structmat": lambda: sm.Operator(pattern, theta).matvec(x)}, theta, x)


def circulant_in_single(device, dtype, toy):
    """The same, where structmat may take its FFT in single precision as the peer does."""
    return in_single_precision(circulant(device, dtype, toy))


def in_single_precision(ways):
    """The same steps, with structmat's allowed less than the highest precision."""

    def allowed():
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return ways["structmat"]()
        finally:
            torch.set_float32_matmul_precision(before)

    return ways | {"structmat": allowed}


def convolution(device, dtype, toy):
    """A 3 × 3 convolution of 16 channels on 32 images of 32²."""
    side, batch = (6, 2) if toy else (32, 32)
    pattern = sm.convolution((side, side), 16, 16, 3, padding=1)
    weight, x = normal(device, dtype, 16, 16, 3, 3), normal(device, dtype, batch, 16, side, side)
    ways = {
        "conv2d": lambda: F.conv2d(x, weight, padding=1).flatten(1),
        "structmat": lambda: sm.Operator(pattern, weight.flatten()).matvec(x.flatten(1)),
    }
    return steps(ways, weight, x)


def tied_convolution(device, dtype, toy):
    """A 3 × 3 convolution of 32 channels on 32 images of 16², with each filter in its four quarter turns."""
    side, batch = (6, 2) if toy else (16, 32)
    filters = torch.arange(8 * 32 * 9).view(8, 32, 3, 3)
    labels = torch.cat([filters.rot90(turn, (2, 3)) for turn in range(4)])
    pattern, labels = (
        sm.convolution((side, side), 32, 32, 3, padding=1).tie(labels.flatten()),
        labels.to(device),
    )
    theta, x = normal(device, dtype, pattern.n_params), normal(device, dtype, batch, 32, side, side)
    ways = {
        "conv2d": lambda: F.conv2d(
            x, theta.index_select(0, labels.flatten()).view_as(labels), padding=1
        ).flatten(1),
        "structmat": lambda: sm.Operator(pattern, theta).matvec(x.flatten(1)),
    }
    return steps(ways, theta, x)


def blocks(device, dtype, toy):
    """32 dense blocks of 128² along the diagonal, at batch 256."""
    size, batch = (16, 4) if toy else (128, 256)
    pattern = sm.block_diag(*[sm.from_mask(torch.ones(size, size))] * 32)
    theta, x = normal(device, dtype, pattern.n_params), normal(device, dtype, batch, 32 * size)

    def bmm():
        return (
            (x.view(batch, 32, size).transpose(0, 1) @ theta.view(32, size, size).mT)
            .transpose(0, 1)
            .flatten(1)
        )

    return steps({"bmm": bmm, "structmat": lambda: sm.Operator(pattern, theta).matvec(x)}, theta, x)


def recurrent(device, dtype, toy):
    """100 steps of a recurrent network with a symmetric 512² matrix, at batch 32."""
    n, count = (70, 3) if toy else (512, 100)
    pattern, drive = sm.symmetric(n), torch.randn(32, n).to(device, dtype)
    theta, ids = normal(device, dtype, pattern.n_params, scale=0.5 / n**0.5), pattern.index_map().to(device)

    def unroll(times):
        h = drive
        for _ in range(count):
            h = torch.tanh(times(h) + drive)
        return h

    ways = {
        "dense, built once": lambda: unroll(theta.index_select(0, ids.flatten()).view(n, n).__rmatmul__),
        "structmat": lambda: unroll(sm.Operator(pattern, theta).prepared().matvec),
    }
    return steps(ways, theta)


def propagation(device, dtype, toy):
    """8 images of 228 × 304, each spread 24 times along its own normalised weights to 8 neighbours."""
    (height, width), count = ((6, 20), 2) if toy else ((228, 304), 24)
    grid = sm.grid((height, width), connectivity=2, symmetric=False)
    fields, image = normal(device, dtype, 8, 8, height, width), normal(device, dtype, 8, height, width)
    inside, offsets = grid.to_fields(image.new_ones(grid.n_params)), grid.offsets

    def spread(weights, x):
        x = F.pad(x, [1] * 4)
        shifted = (x[:, 1 + i : 1 + i + height, 1 + j : 1 + j + width] for i, j in offsets)
        return sum(weight * view for weight, view in zip(weights.unbind(1), shifted, strict=True))

    def slices(once):
        weights, x = inside * fields, image
        weights = weights / weights.abs().sum(1, keepdim=True)
        for _ in range(count):
            x = once(weights, x)
        return x

    def ours():
        W, x = sm.Operator(grid, grid.from_fields(fields)).normalize("abs").prepared(), grid.flatten(image)
        for _ in range(count):
            x = W.matvec(x)
        return grid.unflatten(x)

    once = torch.compile(spread)
    return steps({"compiled slices": lambda: slices(once), "structmat": ours}, fields, image)


def affinities(device, dtype, toy):
    """A bilateral filter of 5 × 5 on 2 images of 192² with 8 channels, whose weights come from 16 features."""
    side, reach = (6, 1) if toy else (192, 2)
    guide, image = (
        normal(device, dtype, 2, 16, side, side, scale=0.15),
        normal(device, dtype, 2, 8, side, side),
    )
    grid = sm.grid((side, side), radius=reach, connectivity=2, symmetric=False, self_loops=True)

    def slices():
        padded = [F.pad(t, [reach] * 4) for t in (guide, image, image.new_ones(side, side))]
        weighted = total = 0
        for i, j in grid.offsets:
            near, values, inside = (t.narrow(-2, reach + i, side).narrow(-1, reach + j, side) for t in padded)
            weight = inside * (near - guide).square().sum(1, keepdim=True).neg().exp()
            weighted, total = weighted + weight * values, total + weight
        return weighted / total

    def ours():
        weights = grid.squared_distance(grid.flatten(guide).mT).neg().exp()
        return grid.unflatten(
            sm.Operator(grid, weights[:, None]).normalize("row").matvec(grid.flatten(image))
        )

    return steps({"shifted slices": slices, "structmat": ours}, guide, image)


JOBS = {
    "window-attention": window_attention,
    "graph-attention": graph_attention,
    "neighbour-max": neighbour_max,
    "new-graphs": new_graphs,
    "new-graphs-large": lambda device, dtype, toy: new_graphs(device, dtype, toy, 45_000),
    "circulant": circulant,
    "circulant-single": circulant_in_single,
    "convolution": convolution,
    "tied-convolution": tied_convolution,
    "blocks": blocks,
    "recurrent": recurrent,
    "propagation": propagation,
    "affinities": affinities,
}


def checked(name, ways):
    """The ways that run. All must agree with the first, and only a compiled peer may fail to run."""
    results = {}
    for way, step in ways.items():
        try:
            results[way] = step()
        except Exception as error:  # whatever the compiler raises
            if not way.startswith("compiled"):
                raise
            print(f"{name}: {way} is left out: {type(error).__name__}")
    want = next(iter(results.values()))
    for way, got in results.items():
        if any((a - b).norm() > 1e-3 * b.norm() for a, b in zip(got, want, strict=True)):
            raise SystemExit(f"{name}: {way} disagrees with the first contender")
    return {way: ways[way] for way in results}


def main(jobs=JOBS, description=__doc__):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(jobs)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=8, help="timing budget for each job")
    parser.add_argument("--no-compile", action="store_true", help="leave out the peers that need a compiler")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    print(timing.describe(args.device))
    for name in args.names or jobs:
        torch.manual_seed(0)
        torch.compiler.reset()
        ways = jobs[name](args.device, torch.float32, False)
        ways = {
            way: step for way, step in ways.items() if not (args.no_compile and way.startswith("compiled"))
        }
        ways = checked(name, ways)
        times = timing.medians(ways, args.seconds, args.device)
        ours, peer = times.pop("structmat"), min(times, key=times.get)
        peaks = [timing.peak_bytes(ways[way], args.device) / 1e6 for way in ("structmat", peer)]
        ratios = ", ".join(f"{times[way] / ours:.2f}x {way}" for way in sorted(times, key=times.get))
        print(f"{name:18}{ours * 1e3:9.2f} ms; {ratios}; {peaks[0]:.0f} and {peaks[1]:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
