"""The ways of storing a pattern's terms, behind the interface of `storage.py`.

Those that are exported here hold arrays. The others are made of structures, and so lie above `structure.py`.
"""

from .compressed import Compressed, compacted
from .listed import Listed
from .resident import Resident
from .runs import Runs, concatenate
from .storage import CHUNK, COL, CONSTANT, PARAM, ROW, Explicit, Storage, are_ones, ones, require_terms

__all__ = [
    "CHUNK",
    "COL",
    "CONSTANT",
    "PARAM",
    "ROW",
    "Compressed",
    "Explicit",
    "Listed",
    "Resident",
    "Runs",
    "Storage",
    "are_ones",
    "compacted",
    "concatenate",
    "ones",
    "require_terms",
]
