"""Pictures of patterns, operators and layers, drawn with matplotlib. None of them calls `show()`."""

from ._fields import fields
from ._graph import graph
from ._layers import layers
from ._spy import spy

__all__ = ["fields", "graph", "layers", "spy"]
