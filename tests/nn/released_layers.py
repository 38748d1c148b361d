"""Programs whose layers were saved while θ was called `weight`, and while `normalize` sorted it.

With release 2c5d575 installed, this file wrote `fixtures/2c5d575/wrapped_layers.pt`:

    python -P tests/nn/released_layers.py tests/fixtures/2c5d575
"""

import sys
from pathlib import Path

import torch
from torch.nn.utils import parametrize, prune

import structmat as sm

EDGES = torch.tensor([[2, 0, 1, 1, 0, 3, 2], [0, 1, 2, 0, 2, 2, 3]])
SOURCES = {"graph": sm.graph(EDGES), "ring": sm.grid((2, 3), symmetric=False, periodic=(False, True))}
AFTERWARDS = {
    "": lambda A: A,
    "transposed": lambda A: 2 * A.T,
    "shifted": lambda A: A.add_diagonal(0.5),
    "with a diagonal": lambda A: A.add_diagonal(torch.arange(float(A.shape[0]))),
    "laplacian": lambda A: A.laplacian(),
    "shifted laplacian": lambda A: A.laplacian().add_diagonal(0.5),
    "laplacian with a diagonal": lambda A: A.laplacian().add_diagonal(torch.arange(float(A.shape[0]))),
}


def normalised(source, kind, step):
    W = sm.Operator(source, torch.arange(1.0, source.n_params + 1) ** 0.5)
    return lambda _: sm.nn.Linear.from_operator(step(W.normalize(kind)))


def plain():
    return sm.nn.Linear(sm.triangular(4))


#: Each takes the name of the parameter.
WRAPPED = {
    "parametrised": lambda name: parametrize.register_parametrization(plain(), name, torch.nn.Softplus()),
    "pruned": lambda name: prune.l1_unstructured(plain(), name, 0.3),
    "normed": lambda name: torch.nn.utils.weight_norm(plain(), name, dim=None),
}
PROGRAMS = WRAPPED | {
    f"{source} {kind} {step}": normalised(SOURCES[source], kind, AFTERWARDS[step])
    for source in SOURCES
    for kind in ("row", "col", "sym", "softmax")
    for step in AFTERWARDS
}
#: These load once the graph is sorted, as CHANGELOG.md says.
COMBINED = {"sum": lambda A: A + A.T, "selection": lambda A: A.select([0, 2], [1, 2, 3])}
UNSORTED = {
    f"{kind} {step}": normalised(SOURCES["graph"], kind, COMBINED[step])
    for kind in ("row", "sym")
    for step in COMBINED
}

if __name__ == "__main__":
    saved = {}
    for key, make in (PROGRAMS | UNSORTED).items():
        layer = make("weight")
        for parameter in layer.parameters():
            parameter.data.add_(torch.rand_like(parameter))
        with torch.no_grad():
            outputs = layer(torch.eye(layer.in_features))
        # torch cannot pickle a parametrised module.
        saved[key] = dict(layer.state_dict()), outputs, layer if key in ("pruned", "normed") else None
    torch.save(saved, Path(sys.argv[1]) / "wrapped_layers.pt")
