"""Values that are made once from an immutable owner and kept with it, in eager and in compiled code.

A *recipe* is `(make, *args)`, for a module-level function `make(owner, *args)`. All that an owner keeps is in
`owner._cache.entries`, by recipe. Nothing there depends on θ.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import registry
from .torch_private import plain_tensors, run_while_tracing

T = TypeVar("T")
Recipe = tuple[Any, ...]

# A loop such as `W = W + V` derives a chain, all of which its first pattern would keep alive. So beyond
# this many links a result is kept only once it is asked for again, as it is on a second training step.
KEPT_LINKS = 8


class Cache:
    """An owner's entries. One that is a weak reference lasts only while something else holds its value."""

    def __init__(self, owner: Owner, sizes: tuple[int, ...]) -> None:
        self.owner, self.key = weakref.ref(owner), registry.enrol(owner)
        #: How compiled code knows the owner: a tensor of shape `(0, key, *sizes)`.
        self.handle = registry.carrier(self.key, *sizes)
        self.entries: dict[Recipe, Any] = {}
        #: The owner that this one was derived from, weakly, and how.
        self.origin: tuple[weakref.ref[Owner], Recipe] | None = None
        self.links = 0

    def __getattr__(self, name: str) -> Any:
        """For compiled code, to which a recipe is an attribute.

        A graph's guards read that attribute of each new owner, which makes the value here. So one graph
        serves every pattern.
        """
        if name not in _traced:
            raise AttributeError(name)
        return self.__dict__.setdefault(name, _follow(self.owner(), _traced[name]))


class Owner:
    """An immutable object with a cache."""

    _cache: Cache

    def _open_cache(self, *sizes: int) -> None:
        self.__dict__["_cache"] = Cache(self, sizes)

    def _equals(self, other: Any) -> bool:
        """Whether `other` can stand in for this one in every way."""
        return False


def cached(owner: Owner, make: Callable[..., T], *args: Any) -> T:
    """`make(owner, *args)`, made once, also when first asked for inside a trace or a transform."""
    if torch.compiler.is_dynamo_compiling():
        return getattr(owner._cache, _trace(owner._cache.handle, make, *args))
    value = owner._cache.entries.get((make, *args), _cache_miss)
    if type(value) is weakref.ref and (value := value()) is None:
        return _fill(owner, (make, *args), make, args)
    return value


def cached_pair(owner: Owner, make: Callable[..., T], other: Owner) -> T:
    """`make(owner, other)`, kept until either of the two goes."""
    if torch.compiler.is_dynamo_compiling():
        to_other, to_value = _trace_pair(owner._cache.handle, make, other._cache.handle)
        # The comparison becomes a guard. It fails if the next pair is related in another way.
        if getattr(owner._cache, to_other)._cache.handle.shape[1] != other._cache.handle.shape[1]:
            raise RuntimeError("A pattern changed while it was being traced. Compile again.")
        return getattr(owner._cache, to_value)
    recipe = (make, _Other(other._cache.key))
    value = owner._cache.entries.get(recipe, _cache_miss)
    if type(value) is weakref.ref and (value := value()) is None:
        value = _fill(owner, recipe, make, (other,))
        forget = weakref.finalize(other, _forget, owner._cache.owner, recipe)
        weakref.finalize(owner, forget.detach)
    return value


class _Other(NamedTuple):
    """An owner in a recipe, which must not keep it alive."""

    key: int


_cache_miss: weakref.ref[Any] = weakref.ref(set())  # dead at once


def _fill(owner: Owner, recipe: Recipe, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    cache = owner._cache
    with plain_tensors():
        entry = value = make(owner, *args)
    if isinstance(value, Owner):
        # Derivations reach a fixed point: what equals an earlier link of the chain is that link.
        earlier = next((link for link, _ in _chain(owner) if link is value or link._equals(value)), None)
        if earlier is not None:
            entry = weakref.ref(value := earlier)
        else:
            value._cache.origin = cache.owner, recipe
            value._cache.links = 0 if recipe in cache.entries else cache.links + 1
            entry = weakref.ref(value) if value._cache.links > KEPT_LINKS else value
    kept = cache.entries.setdefault(recipe, entry)  # another thread may have been first
    if type(kept) is not weakref.ref:
        return kept
    cache.entries[recipe] = entry
    return value


def _forget(owner: weakref.ref[Owner], recipe: Recipe) -> None:
    if (alive := owner()) is not None:
        alive._cache.entries.pop(recipe, None)


def _chain(owner: Owner | None) -> Iterator[tuple[Owner, tuple[Recipe, ...]]]:
    """`owner` and the nearest of those that it was derived from, each with the recipes that lead back down."""
    down: tuple[Recipe, ...] = ()
    while owner is not None and len(down) <= 2 * KEPT_LINKS:
        yield owner, down
        if owner._cache.origin is None:
            return
        parent, recipe = owner._cache.origin
        owner, down = parent(), (recipe, *down)


# Compiled code reaches a value by a *route* from an owner: recipes, or `_UP` to where an owner came from.
_UP = ("up",)
_traced: dict[str, tuple[Recipe, ...]] = {}


class _Relative(NamedTuple):
    """The second owner of a pair, by its route from the first."""

    route: tuple[Recipe, ...]


def _follow(owner: Any, route: tuple[Recipe, ...]) -> Any:
    for step in route:
        if step is _UP:
            owner = owner._cache.origin[0]()
        elif isinstance(step, _Other):
            owner = registry.find(step.key)
        elif isinstance(step[-1], _Relative):
            owner = cached_pair(owner, step[0], _follow(owner, step[-1].route))
        else:
            owner = cached(owner, *step)
    return owner


def _route(owner: Owner, other: Owner) -> tuple[Recipe, ...]:
    """Through a common origin if there is one, as from W to `W.T`. That holds for other patterns too."""
    downs = {id(link): down for link, down in _chain(other)}
    for link, ups in _chain(owner):
        if id(link) in downs:
            route = [_UP] * len(ups)
            for make, *args in downs[id(link)]:
                if args and isinstance(args[0], _Other):
                    args = [_Relative(_route(link, registry.find(args[0].key)))]
                route.append((make, *args))
                link = _follow(link, (route[-1],))
            return tuple(route)
    return (_Other(other._cache.key),)


def _attribute(owner: Owner, route: tuple[Recipe, ...]) -> str:
    name = next((name for name, known in _traced.items() if known == route), f"route_{len(_traced)}")
    _traced[name] = route
    getattr(owner._cache, name)
    return name


@run_while_tracing
def _trace(of: Tensor, *recipe: Any) -> str:
    return _attribute(registry.find(of.shape[1]), (recipe,))


@run_while_tracing
def _trace_pair(first: Tensor, make: Callable[..., Any], second: Tensor) -> tuple[str, str]:
    owner = registry.find(first.shape[1])
    route = _route(owner, registry.find(second.shape[1]))
    return _attribute(owner, route), _attribute(owner, ((make, _Relative(route)),))
