"""Reading one layer's entries of a `state_dict`, of any version. docs/format.md describes them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array
from .._util.cache import cached
from .._util.checks import as_array
from ..operator.degrees import source_of
from ..pattern import Pattern
from ..pattern.checksum import checksum
from ..pattern.entries import free, is_one_to_one
from ..pattern.structure import Structure
from ..pattern.terms import COL, ROW
from ..pattern.terms.renumbered import renumbered
from ..pattern.transfer import sources
from . import fingerprint, stored

FINGERPRINT, PACKED = "pattern_fingerprint", "packed_pattern"
#: The keys of versions 1 and 2, in which θ was called `weight`.
OLD_FINGERPRINT, OLD_PACKED = "_extra_state", "_packed_pattern"
_OLD_THETA = re.compile(r"^(parametrizations\.)?weight(?=(_(orig|mask|g|u|v))?$|\.original|\.\d)")
_DIGESTS: dict[int, Callable[[Structure], bytes]] = {
    1: lambda s: s.fingerprint,
    2: lambda s: cached(s, checksum),
    fingerprint.VERSION: fingerprint.digest,
    fingerprint.VERSION_WITH_BIAS: fingerprint.half_digest,
}


def renamed(name: str) -> str:
    """Today's name for θ, or for what `parametrize` or `prune` keeps of it."""
    return _OLD_THETA.sub(r"\1theta", name)


def subject(prefix: str) -> str:
    return f"The checkpoint of layer {prefix[:-1]!r}" if prefix else "The checkpoint"


def is_sparse(state: Mapping[str, Any], prefix: str) -> bool:
    return any(prefix + key in state for key in (FINGERPRINT, OLD_FINGERPRINT))


def was_left_dense(state: Mapping[str, Any], prefix: str) -> bool:
    """By the `sparsify` that wrote version 1 or 2, which converted fewer kinds of layer."""
    is_matrix = getattr(state.get(prefix + "weight"), "ndim", 0) == 2
    return is_matrix and any(key.endswith(OLD_PACKED) for key in state)


def stored_patterns(
    state: Mapping[str, Any], prefix: str, shape: tuple[int, int] | None
) -> tuple[Pattern | None, Pattern | None]:
    """The weight's and the bias's, if the checkpoint holds them, validated for a `Linear` of this shape if given."""
    key = next((key for key in (PACKED, OLD_PACKED) if prefix + key in state), None)
    if key is None:
        return None, None
    try:
        pattern, bias = stored.read(state[prefix + key], key == PACKED)
    except ValueError as error:
        raise ValueError(f"{subject(prefix)} has a stored pattern that cannot be read. {error}") from None
    if shape is None:
        return pattern, bias
    if pattern.shape != shape:
        raise ValueError(
            f"{subject(prefix)} has a pattern of shape {pattern.shape}, but the layer's shape is {shape}. Build "
            "the model with the sizes that it was saved with."
        )
    if bias is not None and bias.shape != (shape[0], 1):
        raise ValueError(
            f"{subject(prefix)} has a bias pattern of shape {bias.shape}, but the layer needs {(shape[0], 1)}. Get "
            "the checkpoint again."
        )
    for key, own in (("theta", pattern), ("weight", pattern), ("bias", bias)):
        if (
            own is not None
            and isinstance(theta := state.get(prefix + key), Tensor)
            and theta.shape != (own.n_params,)
        ):
            raise ValueError(
                f"{subject(prefix)} has a {renamed(key)} of shape {tuple(theta.shape)} for a pattern of "
                f"{own.n_params} parameters. Get the checkpoint again."
            )
    return pattern, bias


class Match(NamedTuple):
    """The pattern that a layer takes for a checkpoint, and where the saved θ has each of its parameters."""

    pattern: Pattern
    order: Array | None = None


def match(pattern: Pattern, state: Mapping[str, Any], prefix: str, bias: Pattern | None = None) -> Match:
    """For a layer whose weight and bias have these patterns. A checkpoint that was saved with others is refused."""
    if (saved := _saved_fingerprint(state, prefix)) is None:
        return Match(pattern)
    version, digest = saved[0], saved[1:]
    if version not in _DIGESTS:
        raise RuntimeError(
            f"{subject(prefix)} has a pattern fingerprint that is damaged or of version {version}, and this release "
            f"reads versions {list(_DIGESTS)}. Upgrade structmat."
        )
    of_bias = None
    if version == fingerprint.VERSION_WITH_BIAS:
        digest, of_bias = digest[: len(digest) // 2], digest[len(digest) // 2 :]
    candidates = _candidates(pattern, version)
    found = next(
        (found for structure, found in candidates if digest == list(_DIGESTS[version](structure))), None
    )
    if found is None:
        difference = f"another pattern than {pattern!r}"
    elif of_bias == (bias and list(fingerprint.half_digest(bias._structure))):
        return found
    elif bias is None:
        difference = "a bias that is a pattern, which this layer lacks"
    else:
        difference = f"another bias than the pattern {bias!r}"
    advice = (
        "It holds its own pattern, so restore it with sm.nn.load(model, state_dict)."
        if prefix + PACKED in state or prefix + OLD_PACKED in state
        else "Build the layer with the pattern it was trained with, or convert the weights with "
        "pattern.params_from."
    )
    raise RuntimeError(
        f"{subject(prefix)} was saved with {difference}: the fingerprints differ, so its weights would land on other "
        f"entries. {advice}"
    )


def _saved_fingerprint(state: Mapping[str, Any], prefix: str) -> list[int] | None:
    """The version, and then the digest's bytes."""
    for key in (FINGERPRINT, OLD_FINGERPRINT):
        if isinstance(saved := state.get(prefix + key), Tensor) and not saved.is_meta:
            values = np.nan_to_num(as_array(saved, "It").real.ravel().astype(np.float64), nan=-1)
            numbers = np.packbits(values != 0) if key == FINGERPRINT else values.clip(-1, 256).round()
            return numbers.astype(np.int64).tolist() or [0]
    return None


def _candidates(pattern: Pattern, version: int) -> Iterator[tuple[Structure, Match]]:
    """What the same program may have saved."""
    s = pattern._structure
    yield s, Match(pattern)
    if s.has_degrees:  # a Laplacian's degrees were weights of their own
        yield from _candidates(source_of(pattern), version)
    elif version < fingerprint.VERSION and not s.terms.is_described:
        # `normalize` sorted θ, by rows or by columns, and degrees and a diagonal may have been added after it.
        terms, n = s.terms.explicit(), min(s.shape)
        for added, distinct in itertools.product((0, 1, n, n + 1, 2 * n), (True, False)):
            count = max(s.n_params - added, 0)
            head = Structure(s.shape, count, terms.take(terms.params < count))
            if is_one_to_one(head):
                head = Structure(s.shape, count, head.terms, distinct)
                for in_order in (free(head, ROW), free(head, COL), free(head.transposed()).transposed()):
                    order = np.append(sources(head, in_order), np.arange(count, s.n_params))
                    yield renumbered(s, order, None, s.n_params), Match(pattern, order)


def upgrade(state: dict[str, Any], prefix: str, order: Array | None) -> None:
    """Give θ today's name and order, and take out what is said of the pattern."""
    for key in (FINGERPRINT, PACKED, OLD_FINGERPRINT, OLD_PACKED):
        state.pop(prefix + key, None)
    for key in [key for key in state if key.startswith(prefix)]:
        if (new := prefix + renamed(key.removeprefix(prefix))) not in state:
            value = state.pop(key)
            moves = order is not None and isinstance(value, Tensor) and value.shape == order.shape
            state[new] = value[torch.as_tensor(order, device=value.device)] if moves else value
