"""Layers with a matrix of channels for each parameter, with both gradients, against what an expert would write."""

import itertools

import torch
import torch.nn.functional as F

import structmat as sm

from .jobs import hubs, in_single_precision, main, normal, steps

OFFSETS = list(itertools.product((-1, 0, 1), repeat=3))


def layer_on(pattern, channels, device, dtype):
    return sm.nn.Conv(pattern, channels, channels, bias=False, device=device, dtype=dtype)


class OneKindAtATime(torch.autograd.Function):
    """Gather, multiply and scatter for each kind of edge, in both passes, keeping no messages in between."""

    @staticmethod
    def forward(ctx, x, matrices, edges):
        ctx.save_for_backward(x, matrices)
        ctx.edges, y = edges, torch.zeros_like(x)
        for matrix, (targets, sources) in zip(matrices, edges, strict=True):
            y.index_add_(0, targets, torch.mm(x.index_select(0, sources), matrix))
        return y

    @staticmethod
    def backward(ctx, g):
        x, matrices = ctx.saved_tensors
        dx, dmatrices = torch.zeros_like(x), torch.empty_like(matrices)
        for matrix, dmatrix, (targets, sources) in zip(matrices, dmatrices, ctx.edges, strict=True):
            arriving = g.index_select(0, targets)
            torch.mm(x.index_select(0, sources).T, arriving, out=dmatrix)
            dx.index_add_(0, sources, torch.mm(arriving, matrix.T))
        return dx, dmatrices, None


def typed_edges(pattern, channels, device, dtype):
    """The peers' edges are sorted by kind beforehand."""
    conv, x = layer_on(pattern, channels, device, dtype), normal(device, dtype, pattern.shape[1], channels)
    rows, cols, kinds, _ = pattern.terms
    ends, counts = torch.stack([rows, cols])[:, kinds.argsort(stable=True)].to(device), kinds.bincount()
    counts = F.pad(counts, (0, pattern.n_params - len(counts))).tolist()
    edges = [tuple(part.contiguous()) for part in ends.split(counts, 1)]

    def matrices():
        return conv.weight.permute(2, 1, 0).contiguous()

    def messages():
        inputs = x.index_select(0, ends[1]).split(counts)
        return torch.zeros_like(x).index_add(0, ends[0], torch.cat(list(map(torch.mm, inputs, matrices()))))

    ways = {
        "one kind at a time": lambda: OneKindAtATime.apply(x, matrices(), edges),
        "all messages": messages,
        "structmat": lambda: conv(x),
    }
    return steps(ways, x, conv.weight, eager=["one kind at a time"])


def relations(device, dtype, toy, sizes=(30_000, 300_000, 16, 64)):
    """A relational GCN layer of 64 channels on 30,000 nodes and 300,000 edges, of 16 types by Zipf's law."""
    n, n_edges, n_kinds, channels = (20, 100, 3, 8) if toy else sizes
    sources, targets = hubs(n, n_edges, "cpu")
    kinds = torch.multinomial(torch.arange(1.0, n_kinds + 1).reciprocal(), len(sources), replacement=True)
    return typed_edges(sm.Pattern(n, targets, sources, kinds, n_params=n_kinds), channels, device, dtype)


def many_relations(device, dtype, toy):
    """The same with 16 channels, on 8,285 nodes and 58,000 edges of 90 types."""
    return relations(device, dtype, toy, (8285, 58_086, 90, 16))


def sphere(radius):
    """The voxels that a sphere's surface passes through, in a volume with an empty border."""
    points = radius * F.normalize(torch.randn(150 * radius**2, 3))
    volume = torch.zeros([2 * radius + 3] * 3, dtype=torch.bool)
    volume[(points.round().long() + radius + 1).unbind(1)] = True
    return volume


def on_voxels(volume):
    return sm.grid(volume.shape, offsets=OFFSETS, symmetric=False, mask=volume, share=True)


def voxels(device, dtype, toy, sizes=(45, 32)):
    """A 3 × 3 × 3 submanifold convolution of 32 channels, on the 34,000 voxels of a sphere's surface."""
    radius, channels = (1, 8) if toy else sizes
    return typed_edges(on_voxels(sphere(radius)), channels, device, dtype)


def new_voxels(device, dtype, toy):
    """The same on a new point cloud at every step, so each contender first finds every voxel's neighbours."""
    volume, channels = sphere(1 if toy else 45), 8 if toy else 32
    conv = layer_on(on_voxels(volume), channels, device, dtype)
    x, occupied = normal(device, dtype, conv.pattern.shape[1], channels), volume.to(device)
    shifts = [sum(step * stride for step, stride in zip(o, volume.stride(), strict=True)) for o in OFFSETS]

    def by_hand():
        places = occupied.flatten().nonzero()[:, 0]
        numbers, edges = places.new_full((volume.numel(),), -1), []
        numbers[places] = torch.arange(len(places), device=device)
        for shift in shifts:
            neighbours = numbers[places + shift]
            targets = (neighbours >= 0).nonzero()[:, 0]
            edges.append((targets, neighbours[targets]))
        return OneKindAtATime.apply(x, conv.weight.permute(2, 1, 0).contiguous(), edges)

    ways = {"one kind at a time": by_hand, "structmat": lambda: conv(x, on_voxels(occupied))}
    return steps(ways, x, conv.weight, eager=["one kind at a time"])


def group(device, dtype, toy, sizes=(5, 16, 64)):
    """A convolution of 16 channels over the 120 permutations of five letters, at batch 64."""
    letters, channels, batch = (3, 12, 2) if toy else sizes
    elements = torch.tensor(list(itertools.permutations(range(letters))))
    quotients = elements.argsort(1)[:, elements]
    table = (quotients[:, :, None] == elements).all(-1).int().argmax(-1)
    conv = layer_on(sm.from_index_map(table), channels, device, dtype)
    x, table = normal(device, dtype, batch, len(table), channels), table.to(device)

    def whole_matrix():
        blocks = conv.weight.permute(2, 0, 1).contiguous().index_select(0, table.flatten())
        matrix = blocks.view(*table.shape, channels, channels).transpose(1, 2).flatten(2).flatten(0, 1)
        return F.linear(x.flatten(1), matrix).view_as(x)

    return steps({"dense weight": whole_matrix, "structmat": lambda: conv(x)}, x, conv.weight)


def ring(device, dtype, toy, sizes=(64, 16, 128)):
    """A circulant of size 64 with 16 channels, at batch 128. Both may take their FFT in single precision."""
    n, channels, batch = (8, 8, 2) if toy else sizes
    conv, x = layer_on(sm.circulant(n), channels, device, dtype), normal(device, dtype, batch, n, channels)

    def fft():
        signals = torch.fft.rfft(x.float(), dim=1).transpose(0, 1).contiguous()
        filters = torch.fft.rfft(conv.weight.float()).permute(2, 1, 0).conj().contiguous()
        return torch.fft.irfft(torch.bmm(signals, filters), n, 0).transpose(0, 1).to(dtype)

    return in_single_precision(steps({"torch.fft": fft, "structmat": lambda: conv(x)}, x, conv.weight))


def sets(device, dtype, toy, sizes=(100, 32, 32)):
    """A DeepSets layer of 32 channels on 32 sets of 100 elements."""
    n, channels, batch = (8, 8, 2) if toy else sizes
    conv = layer_on(sm.from_index_map(1 - torch.eye(n, dtype=torch.long)), channels, device, dtype)
    x = normal(device, dtype, batch, n, channels)

    def closed_form():
        own, others = conv.weight[..., 0], conv.weight[..., 1]
        return F.linear(x, own - others) + F.linear(x.sum(1, keepdim=True), others)

    return steps({"closed form": closed_form, "structmat": lambda: conv(x)}, x, conv.weight)


def block_sparse(device, dtype, toy, sizes=(20_000, 4)):
    """A 4 × 4 block on each of 200,000 edges between 20,000 nodes, with 16 features, as in a sheaf network."""
    n, d = (30, 4) if toy else sizes
    edges = hubs(n, 10 * n, "cpu")
    pattern, (sources, targets) = sm.kron(sm.graph(edges, n_nodes=n), sm.dense(d)), edges.to(device)
    theta, x = normal(device, dtype, pattern.n_params), normal(device, dtype, d * n, 16)

    def messages():
        stalks = x.view(n, d, 16)
        products = torch.bmm(theta.view(-1, d, d), stalks.index_select(0, sources))
        return torch.zeros_like(stalks).index_add_(0, targets, products).view_as(x)

    return steps({"gather and bmm": messages, "structmat": lambda: sm.Operator(pattern, theta) @ x}, theta, x)


JOBS = {
    "relations": relations,
    "many-relations": many_relations,
    "voxels": voxels,
    "new-voxels": new_voxels,
    "group": group,
    "ring": ring,
    "sets": sets,
    "block-sparse": block_sparse,
}

if __name__ == "__main__":
    main(JOBS, __doc__)
