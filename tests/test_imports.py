"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import importlib.util

from tests.helpers import ROOT

LEVELS = {
    "_util": 0,
    "simd": 1,
    "pattern": 2,
    "kernels": 3,
    **dict.fromkeys(["operator", "builders"], 4),
    **dict.fromkeys(["nn", "linalg", "io", "plot"], 5),
    "distributed": 6,
    "_released": 7,
}


def imports():
    """For each module, the package's modules that it imports, at the top or inside a function, but not for types."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "structmat").rglob("*.py")
    }
    found = {name: set() for name in paths}
    for name, path in paths.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        tree = ast.parse(path.read_text(encoding="utf-8"))
        tree.body = [
            n for n in tree.body if not (isinstance(n, ast.If) and ast.unparse(n.test) == "TYPE_CHECKING")
        ]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                targets = {f"{base}.{a.name}" if f"{base}.{a.name}" in paths else base for a in node.names}
                found[name] |= targets & paths.keys()
    return found


def level(name):
    return LEVELS[name.split(".")[1]] if "." in name else 8


def test_imports_run_downward():
    assert [(a, b) for a, targets in imports().items() for b in targets if level(b) > level(a)] == []


def test_imports_have_no_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("structmat.pattern") < order.index("structmat.operator") < order.index("structmat.nn")
