"""Which card a rank uses for NCCL's sizes and indices, with stand-ins for the group and the cards."""

from types import SimpleNamespace

import pytest
import torch

from structmat.distributed import ranks


@pytest.mark.parametrize(
    ("backends", "bound", "current", "cards", "want"),
    [
        ("cpu:gloo,cuda:nccl", None, 0, 4, "cpu"),
        ("cuda:nccl", None, 0, 4, "cuda:2"),
        ("cuda:nccl", None, 3, 4, "cuda:3"),
        ("cuda:nccl", torch.device("cuda:0"), 3, 4, "cuda:0"),
        ("cuda:nccl", None, 0, 1, "cuda:0"),  # each process sees only its own card
    ],
)
def test_the_card_of_local_rank_2(backends, bound, current, cards, want, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(ranks.dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert ranks._device_of(SimpleNamespace(bound_device_id=bound)) == torch.device(want)
