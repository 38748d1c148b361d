"""Values that are made once from an immutable owner and kept with it, in eager and in compiled code.

A *recipe* is `(make, *args)`, for a module-level function `make(owner, *args)`. All that an owner keeps is in
`owner._cache.entries`, by recipe. Its planned calls lie there too, under keys of their own. Nothing there depends
on θ's values.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import registry
from .torch_private import plain_tensors, run_while_tracing

T = TypeVar("T")
Recipe = tuple[Any, ...]

# A loop such as `W = W + V` derives each pattern from the last. If each kept the next, the first would keep
# them all alive. So a result more than this many derivations deep is held weakly, until it is asked for a
# second time, as it is on a second training step.
KEPT_DEPTH = 8


class Cache:
    """An owner's entries. One that is a weak reference lasts only while something else holds its value."""

    def __init__(self, owner: Owner, sizes: tuple[int, ...]) -> None:
        self.owner, self.sizes = weakref.ref(owner), sizes
        self.entries: dict[Recipe, Any] = {}
        #: The owner that this one was derived from, weakly, and how.
        self.origin: tuple[weakref.ref[Owner], Recipe] | None = None
        #: The derivations that lead here from the last owner that is kept for its own sake.
        self.depth = 0
        #: For each recipe of a pair, a weak reference to the second owner, which drops the entry when that goes.
        self.partners: dict[Recipe, weakref.ref[Owner]] = {}
        _unnamed.add(weakref.ref(self, _unnamed.discard))

    def __getattr__(self, name: str) -> Any:
        """Made on first use, for compiled code: the owner's `key` in the registry, its `handle`, or a recipe's value.

        A graph's guards read that attribute of each new owner, which makes the value here. So one graph
        serves every pattern.
        """
        if name == "key":
            value: Any = registry.register(self.owner())
        elif name == "handle":
            value = registry.numbers_as_shape(self.key, *self.sizes)
        elif name in _routes:
            value = _follow(self.owner(), _routes[name])
        else:
            raise AttributeError(name)
        return self.__dict__.setdefault(name, value)


#: The caches that may have no handle yet.
_unnamed: set[weakref.ref[Cache]] = set()


class Owner:
    """An immutable object with a cache."""

    _cache: Cache

    def _open_cache(self, *sizes: int) -> None:
        self.__dict__["_cache"] = Cache(self, sizes)

    def _equals(self, other: Any) -> bool:
        """Whether `other` can stand in for this one in every way."""
        return False


def handle_of(owner: Owner) -> Tensor:
    """How compiled code knows an owner: a tensor of shape `(0, key, *sizes)`."""
    if torch.compiler.is_dynamo_compiling():
        _name_all()
    return owner._cache.handle


@run_while_tracing
def _name_all() -> bool:
    """Dynamo must find a handle in place, and cannot hand us the owner that it is tracing."""
    for reference in _unnamed.copy():
        if (cache := reference()) is not None and (_owner := cache.owner()) is not None:
            _ = cache.handle
        _unnamed.discard(reference)
    return True


def cached(owner: Owner, make: Callable[..., T], *args: Any) -> T:
    """`make(owner, *args)`, made once, also when first asked for inside a trace or a transform."""
    if torch.compiler.is_dynamo_compiling():
        return getattr(owner._cache, _traced_route(handle_of(owner), make, *args))
    value = owner._cache.entries.get((make, *args), _cache_miss)
    if type(value) is weakref.ref and (value := value()) is None:
        return _fill(owner, (make, *args), make, args)
    return value


def cached_pair(owner: Owner, make: Callable[..., T], other: Owner) -> T:
    """`make(owner, other)`, kept until either of the two goes."""
    if torch.compiler.is_dynamo_compiling():
        to_other, to_value = _traced_pair_routes(handle_of(owner), make, handle_of(other))
        # The comparison becomes a guard. It fails if the next pair is related in another way.
        if handle_of(getattr(owner._cache, to_other)).shape[1] != handle_of(other).shape[1]:
            raise RuntimeError("A pattern changed while it was being traced. Compile again.")
        return getattr(owner._cache, to_value)
    recipe = (make, _Partner(other._cache.key))
    value = owner._cache.entries.get(recipe, _cache_miss)
    if type(value) is weakref.ref and (value := value()) is None:
        value = _fill(owner, recipe, make, (other,))
        owner._cache.partners[recipe] = weakref.ref(other, partial(_forget, owner._cache.owner, recipe))
    return value


class _Partner(NamedTuple):
    """An owner in a recipe, which must not keep it alive."""

    key: int


_cache_miss: weakref.ref[Any] = weakref.ref(set())  # dead at once


def _fill(owner: Owner, recipe: Recipe, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    cache = owner._cache
    with plain_tensors():
        entry = value = make(owner, *args)
    if isinstance(value, Owner):
        # Derivations reach a fixed point: what equals an owner that it came from is that owner.
        for earlier, _ in _lineage(owner):
            if earlier is value or earlier._equals(value):
                entry = weakref.ref(value := earlier)
                break
        else:
            value._cache.origin = cache.owner, recipe
            depth = max([source._cache.depth for source in (owner, *args) if isinstance(source, Owner)])
            value._cache.depth = 0 if recipe in cache.entries else depth + 1
            entry = weakref.ref(value) if value._cache.depth > KEPT_DEPTH else value
    kept = cache.entries.setdefault(recipe, entry)  # another thread may have been first
    if type(kept) is not weakref.ref:
        return kept
    cache.entries[recipe] = entry
    return value


def _forget(owner: weakref.ref[Owner], recipe: Recipe, _: Any) -> None:
    if (alive := owner()) is not None:
        alive._cache.entries.pop(recipe, None)
        alive._cache.partners.pop(recipe, None)


def _lineage(owner: Owner | None) -> Iterator[tuple[Owner, tuple[Recipe, ...]]]:
    """`owner` and the nearest of those that it was derived from, each with the recipes that lead back down."""
    down: tuple[Recipe, ...] = ()
    while owner is not None and len(down) <= 2 * KEPT_DEPTH:
        yield owner, down
        if owner._cache.origin is None:
            return
        parent, recipe = owner._cache.origin
        owner, down = parent(), (recipe, *down)


# Compiled code reaches a value by a *route* from an owner: recipes, or `_TO_SOURCE` to where an owner came from.
_TO_SOURCE = ("source",)
_routes: dict[str, tuple[Recipe, ...]] = {}


class _PartnerByRoute(NamedTuple):
    """The second owner of a pair, by its route from the first."""

    route: tuple[Recipe, ...]


def _follow(owner: Any, route: tuple[Recipe, ...]) -> Any:
    for step in route:
        if step is _TO_SOURCE:
            owner = owner._cache.origin[0]()
        elif isinstance(step, _Partner):
            owner = registry.find(step.key)
        elif isinstance(step[-1], _PartnerByRoute):
            owner = cached_pair(owner, step[0], _follow(owner, step[-1].route))
        else:
            owner = cached(owner, *step)
    return owner


def _route(owner: Owner, other: Owner) -> tuple[Recipe, ...]:
    """Through a common origin if there is one, as from W to `W.T`. That holds for other patterns too."""
    downs = {id(link): down for link, down in _lineage(other)}
    for link, ups in _lineage(owner):
        if id(link) in downs:
            route = [_TO_SOURCE] * len(ups)
            for make, *args in downs[id(link)]:
                if args and isinstance(args[0], _Partner):
                    args = [_PartnerByRoute(_route(link, registry.find(args[0].key)))]
                route.append((make, *args))
                link = _follow(link, (route[-1],))
            return tuple(route)
    return (_Partner(other._cache.key),)


def _name_route(owner: Owner, route: tuple[Recipe, ...]) -> str:
    name = next((name for name, known in _routes.items() if known == route), f"route_{len(_routes)}")
    _routes[name] = route
    getattr(owner._cache, name)
    return name


@run_while_tracing
def _traced_route(of: Tensor, *recipe: Any) -> str:
    return _name_route(registry.find(of.shape[1]), (recipe,))


@run_while_tracing
def _traced_pair_routes(first: Tensor, make: Callable[..., Any], second: Tensor) -> tuple[str, str]:
    owner = registry.find(first.shape[1])
    route = _route(owner, registry.find(second.shape[1]))
    return _name_route(owner, route), _name_route(owner, ((make, _PartnerByRoute(route)),))
