"""The arguments of one call to `read`, checked, and the warnings that it gathers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._util.checks import as_choice, as_flag, as_int, as_labels, is_scalar
from .._util.memory import format_bytes


@dataclass
class Request:
    """`None` leaves a matter to be worked out from the file."""

    max_bytes: int = 2**31
    format: str | None = None
    symmetric: bool | None = None
    bipartite: bool | None = None
    nodes: Any = None
    sources: Any = None
    targets: Any = None
    unknown: str | None = None
    source: str | int | None = None
    target: str | int | None = None
    weight: str | int | None = None
    header: bool | None = None
    index: bool | None = None
    key: str | None = None
    sep: str | None = None
    decimal: str | None = None
    comment: str | None = None
    encoding: str | None = None
    skip_rows: Any = None
    missing: Any = None
    undirected: bool = False  # whether the file says that u v and v u are repeats of one edge
    written: bool = False  # whether the file is just as `write` makes it, so that its labels are exact
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.max_bytes = as_int(self.max_bytes, "max_bytes", minimum=0)
        as_choice(self.unknown, "unknown", ("error", "drop", None))
        self.unknown = "drop" if self.unknown == "drop" else None
        for name in self.given("symmetric", "bipartite", "header", "index"):
            setattr(self, name, as_flag(getattr(self, name), name))
        for name in self.given("nodes", "sources", "targets"):
            setattr(self, name, as_labels(getattr(self, name), name))
        for name in self.given("source", "target", "weight"):
            column = getattr(self, name)
            if not isinstance(column, str) and (name != "weight" or column is not False):
                what = f"{name}, unlike the lists sources= and targets=, picks a column: if no name, it"
                setattr(self, name, as_int(column, what, minimum=0))
        self._check_text_arguments()
        if self.given("sources", "targets"):
            if self.bipartite is False:
                raise ValueError("sources= and targets= make a bipartite graph. Leave out bipartite=False.")
            self.bipartite = True
        if self.bipartite and (self.symmetric or self.nodes is not None):
            raise ValueError(
                "A bipartite graph takes sources= and targets=, and no nodes= or symmetric=True. Pass one "
                "kind or the other."
            )

    def _check_text_arguments(self) -> None:
        as_choice(self.decimal, "decimal", (None, ".", ","))
        for name in self.given("sep", "comment", "encoding", "key"):
            if not isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be a string, but is {getattr(self, name)!r}. Pass a string.")
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '"\r\n'):
            raise ValueError(
                f"sep must be one character, and no quote or line end, but is {self.sep!r}. Pass ' ' for any "
                "run of spaces and tabs."
            )
        if self.given("skip_rows") and is_scalar(self.skip_rows):
            self.skip_rows = range(1, as_int(self.skip_rows, "skip_rows", minimum=0) + 1)
        elif self.given("skip_rows"):
            self.skip_rows = {as_int(n, "A line number in skip_rows", minimum=1) for n in self.skip_rows}
        if self.given("missing"):
            one = isinstance(self.missing, str) or is_scalar(self.missing)
            self.missing = [self.missing] if one else list(self.missing)
            if not all(isinstance(text, str) for text in self.missing):
                raise TypeError(f"missing must list strings, but is {self.missing!r}. Pass ['NA'], say.")

    def given(self, *names: str) -> list[str]:
        """Those of these arguments that the caller passed."""
        return [name for name in names if getattr(self, name) is not None]

    def refuse(self, kind: str, *names: str) -> None:
        """An argument that would be ignored is an error."""
        for name in self.given(*names):
            raise ValueError(
                f"{name}= does not apply to {kind}. Leave it out, or pass format= if the file is of another kind."
            )

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def pick(self, parts: dict[str, Any], what: str) -> Any:
        """The part of a file that `key` names, or its only one."""
        if self.key not in parts and (self.key is not None or len(parts) != 1):
            raise ValueError(
                f"One {what} is read, but the file has {quoted(list(parts))}. Pass key= to name it."
            )
        return parts[self.key or next(iter(parts))]

    def allow(self, size: int, what: str) -> None:
        """Refuse a size that a file claims, before anything of that size is made."""
        if size > self.max_bytes:
            raise ValueError(
                f"{what} would take {format_bytes(min(size, 10**30))} or more, and the limit is "
                f"{format_bytes(self.max_bytes)}. If the file is sound, raise max_bytes={self.max_bytes}."
            )

    def allow_unknown(self, node: Any, place: str, argument: str) -> None:
        if self.unknown != "drop":
            raise ValueError(
                f"The node {node!r} at {place} is not in {argument}. Add it, or pass unknown='drop'."
            )

    def allow_shape(self, shape: tuple[int, ...]) -> None:
        self.allow(8 * max(shape), f"One vector for a matrix of shape {shape}")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def quoted(text: object) -> str:
    """A piece of a file, short enough for a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:77] + "..."


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Around another library's reader, which may raise any error for a damaged file."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"The {kind} is damaged or cut short ({error!s:.200}). Get the file again."
        ) from None
