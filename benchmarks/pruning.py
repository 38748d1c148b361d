"""DistilBERT at 90% sparsity against torch.nn.utils.prune, and the cost of rewiring a layer.

    python -m benchmarks.pruning [step size rewire] [--batch 8 --tokens 32] [--model NAME] [--quick]

A step is forward, backward and AdamW. The embeddings stay dense and cost both sides the same, so it is timed with
them trained and frozen. Without --model the weights are random, and nothing is downloaded.
`step` and `size` need the `transformers` package.
"""

import argparse
import copy
import functools
import statistics

import torch
from torch.nn.utils import prune

import structmat as sm

from .timing import describe, medians, seconds

SPARSITY = 0.9


@functools.cache
def distilbert(name, quick):
    from transformers import AutoModelForSequenceClassification, DistilBertConfig

    if name is not None:
        return AutoModelForSequenceClassification.from_pretrained(name).train()
    tiny = {"vocab_size": 200, "dim": 64, "hidden_dim": 256, "n_layers": 1, "n_heads": 2}
    return AutoModelForSequenceClassification.from_config(DistilBertConfig(**(tiny if quick else {})))


def sparse_copy(model):
    return sm.nn.sparsify(copy.deepcopy(model), SPARSITY, include=lambda _, m: isinstance(m, torch.nn.Linear))


def linears(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}


def training_step(model, loss, fused=None):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused)

    def step():
        optimiser.zero_grad()
        loss(model).backward()
        optimiser.step()

    return step, optimiser


def step(args):
    masked = copy.deepcopy(distilbert(args.model, args.quick)).to(args.device)
    sparse = sparse_copy(masked)
    for layer in linears(masked).values():
        prune.l1_unstructured(layer, "weight", SPARSITY)
    tokens = torch.randint(200, (args.batch, args.tokens), device=args.device)
    with torch.no_grad():
        torch.testing.assert_close(
            sparse.eval()(tokens).logits, masked.eval()(tokens).logits, rtol=0, atol=1e-4
        )
    steps = {
        name: training_step(model.train(), lambda m: m(tokens, labels=tokens[:, 0] % 2).loss, args.fused)[0]
        for name, model in (("structmat", sparse), ("prune", masked))
    }
    lines = [f"{args.batch} × {args.tokens} tokens (target: 3×)"]
    for embeddings in ("trained", "frozen"):
        for model in (sparse, masked):
            model.base_model.embeddings.requires_grad_(embeddings == "trained")
        ours, theirs = medians(steps, args.seconds, args.device).values()
        lines.append(
            f"embeddings {embeddings}: {1e3 * ours:.0f} ms against {1e3 * theirs:.0f} ms, {theirs / ours:.1f}×"
        )
    return "\n        ".join(lines)


def size(args):
    dense = linears(model := distilbert(args.model, args.quick))
    state = sparse_copy(model).state_dict()
    keys = (f"{name}.{part}" for name in dense for part in ("theta", "pattern_fingerprint", "packed_pattern"))
    ours, theirs = (
        sum(state[key].nbytes for key in keys),
        sum(layer.weight.nbytes for layer in dense.values()),
    )
    return f"{ours / 1e6:.1f} MB with patterns, {ours / theirs:.1%} of {theirs / 1e6:.1f} MB (target: at most 20%)"


def rewire(args):
    n = 100 if args.quick else 2000
    layer = sm.nn.Linear(sm.random(n, density=0.1, seed=0), device=args.device)
    x = torch.randn(args.batch * args.tokens, n, device=args.device, requires_grad=True)
    train, optimiser = training_step(layer, lambda m: m(x).square().mean(), args.fused)
    train()
    rounds = []
    for seed in range(1, 8):
        kept = layer.pattern.prune(torch.rand(layer.pattern.n_params) < 0.3)
        drawn = sm.random(n, density=0.1 - kept.n_params / n**2, seed=seed)
        move = functools.partial(layer.rewire, (kept + drawn).untie(), optimiser)
        rounds.append([seconds(call, args.device) for call in (move, train, train)])
    moving, first, later = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"{layer.pattern.nnz:,} entries: {1e3 * moving:.0f} ms, and {1e3 * (first - later):.0f} ms to plan in the next "
        f"step; together {(moving + first - later) / later:.1f} steps of {1e3 * later:.0f} ms (target: a few)"
    )


WORKLOADS = {"step": step, "size": size, "rewire": rewire}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument(
        "--fused", action="store_true", default=None, help="use the fused AdamW on both sides"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that it runs")
    parser.add_argument("--seconds", type=float, default=0, help="how long to time the step, at least")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    torch.manual_seed(0)
    print(describe(args.device))
    for name in args.workloads or WORKLOADS:
        print(f"{name:8}{WORKLOADS[name](args)}", flush=True)


if __name__ == "__main__":
    main()
