"""Stand-ins for the private classes that pickles of release 0.1.0 name.

A derived operator's `Sources` held nothing, and a factorisation factors again from its operator and mask.
So all of them just take what they are given.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from .linalg import Factorization


class _Object:
    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {})


class _Tuple(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> _Tuple:
        return super().__new__(cls, fields)


_MODULES: dict[str, dict[str, type]] = {
    "_freshness": {"Sources": _Object},
    "linalg._solve": {"Factorization": Factorization, "_Equations": _Object},
    "linalg._derivatives": {"System": _Object},
    "linalg._problem": {"Options": _Tuple, "Problem": _Tuple},
    "linalg._assembly": {"Assembly": _Object},
    "linalg._direct": {"Direct": _Object},
    "linalg._factors": {"Factors": _Object, "Triangle": _Tuple},
    "linalg._triangular": {"DenseTriangle": _Object, "SparseTriangle": _Object},
}

for _name, _classes in _MODULES.items():
    sys.modules[f"structmat.{_name}"] = _module = types.ModuleType(f"structmat.{_name}")
    vars(_module).update(_classes)
