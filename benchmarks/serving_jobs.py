"""One token through a stack of pruned layers, without gradients, as when a language model writes."""

import torch
import torch.nn.functional as F

import structmat as sm

from .jobs import main


def tokens(device, dtype, toy, sparsity):
    """20 layers of 1536 × 576, the size of SmolLM2-135M's. Together they outgrow a core's caches."""
    depth, shape = (2, (48, 24)) if toy else (20, (1536, 576))
    masks = torch.rand(depth, *shape) >= sparsity
    weights = list((masks * torch.randn(masks.shape)).to(device, dtype))
    layers = [
        sm.nn.Linear.from_operator(sm.Operator(sm.from_mask(mask), weight[mask.to(device)]))
        for mask, weight in zip(masks, weights, strict=True)
    ]
    x = torch.randn(1, shape[1]).to(device, dtype)

    def with_int32_indices(A):
        return torch.sparse_csr_tensor(A.crow_indices().int(), A.col_indices().int(), A.values(), A.shape)

    ways = {"dense": lambda: [F.linear(x, weight) for weight in weights]}
    ways["compiled dense"] = torch.compile(ways["dense"])
    if dtype.itemsize > 2:  # torch's CSR lacks half precision on a CPU
        matrices = [with_int32_indices(weight.to_sparse_csr()) for weight in weights]
        ways["torch CSR"] = lambda: [torch.mv(A, x[0])[None] for A in matrices]
    ways["structmat"] = lambda: [layer(x) for layer in layers]
    return {name: torch.no_grad()(way) for name, way in ways.items()}


JOBS = {
    "tokens-50": lambda device, dtype, toy: tokens(device, dtype, toy, 0.5),
    "tokens-90": lambda device, dtype, toy: tokens(device, dtype, toy, 0.9),
}

if __name__ == "__main__":
    main(JOBS, __doc__)
