"""`elements`, against a loop over the cells."""

import pickle

import numpy as np
import pytest
import torch

import structmat as sm
from tests.helpers import check_step, close, leaf

CELLS = [[0, 1, 2], [3, 2, 1], [5, 0, 5], [0, 1, 2]]


def assembled(matrices, dofs, n_nodes):
    result = matrices.new_zeros(n_nodes * dofs, n_nodes * dofs)
    for cell, matrix in zip(CELLS, matrices, strict=True):
        unknowns = torch.tensor([node * dofs + d for node in cell for d in range(dofs)], device=matrix.device)
        result = result.index_put((unknowns[:, None], unknowns), matrix, accumulate=True)
    return result


@pytest.mark.parametrize("dofs", [1, 2])
@pytest.mark.parametrize("batch", [(), (4,)], ids=["shared", "per cell"])
def test_one_value_per_cell(dofs, batch, device):
    local = leaf(*batch, 3 * dofs, 3 * dofs, device=device).detach()
    pattern = sm.elements(torch.tensor(CELLS, device=device), local, n_nodes=7)
    assert pattern == sm.elements(CELLS, local, dofs=dofs, n_nodes=7) == pickle.loads(pickle.dumps(pattern))
    check_step(
        lambda theta, x: sm.Operator(pattern, theta) @ x,
        lambda theta, x: assembled(theta[:, None, None] * local, dofs, 7) @ x,
        leaf(4, device=device),
        leaf(7 * dofs, 1, device=device),
    )


def test_the_cells_own_matrices():
    matrices = leaf(4, 6, 6)
    close(sm.Operator(sm.elements(CELLS, dofs=2), matrices.flatten()).to_dense(), assembled(matrices, 2, 6))
    assert sm.elements(np.zeros((0, 3), int), np.eye(6), n_nodes=2).shape == (4, 4)


def test_only_rounding_is_made_symmetric():
    local = np.array([[[1, 0.5], [0.5 + gap, 1]] for gap in (2e-16, 1e-13)])
    matrix = sm.Operator(sm.elements([[0, 1], [2, 3]], local), torch.ones(2).double()).to_dense()
    assert matrix[0, 1] == matrix[1, 0] and matrix[2:, 2:].tolist() == local[1].tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cells": [[0, 1], [1, -1]]}, ValueError, r"cell 1 is \[1, -1\]"),
        ({"n_nodes": 5}, ValueError, r"\[0, 5\), but cell 2 "),
        ({"cells": [[0, 1], [1, 2], [0, 1, 2]]}, ValueError, "cell 2 has 3"),
        ({"cells": [[0, 1], [0.5, 1]]}, TypeError, "integers, but cell 1 is"),
        ({"cells": [0, 1]}, ValueError, "2-D"),
        ({"cells": [[], []]}, ValueError, "at least one node"),
        ({"dofs": 0}, ValueError, "dofs"),
        ({"dofs": 10**6}, MemoryError, "These cells"),
        ({"local": np.eye(4)}, ValueError, r"but has \(4, 4\)"),
        ({"local": np.eye(6), "dofs": 3}, ValueError, r"\(9, 9\)"),
        ({"local": np.ones((3, 3, 3))}, ValueError, "For 4 cells"),
        ({"local": 1.0}, ValueError, "shape"),
        ({"local": np.eye(3) * 1j}, TypeError, "real"),
        ({"local": torch.eye(3) / torch.tensor([1, 1, 0, 1])[:, None, None]}, ValueError, "cell 2 holds"),
        ({"local": torch.eye(3, requires_grad=True)}, ValueError, "gradient"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        sm.elements(**{"cells": CELLS} | arguments)
