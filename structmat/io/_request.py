"""The arguments of one call to `read`, checked, and the warnings that it gathers."""

from __future__ import annotations

import io
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .._util.checks import Labels, as_choice, as_flag, as_int, as_labels, is_scalar
from .._util.memory import format_bytes


@dataclass
class Request:
    """`None` leaves a matter to be worked out from the file."""

    max_bytes: int
    format: str | None
    symmetric: bool | None
    bipartite: bool | None
    nodes: Labels | None
    sources: Labels | None
    targets: Labels | None
    unknown: str | None
    source: str | int | None
    target: str | int | None
    weight: str | int | None
    header: bool | None
    sep: str | None
    decimal: str | None
    comment: str | None
    encoding: str | None
    skip_rows: int | Collection[int] | None
    missing: Collection[str] | None
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.max_bytes = as_int(self.max_bytes, "max_bytes", minimum=0)
        as_choice(self.unknown, "unknown", ("error", "drop"))
        self.unknown = None if self.unknown == "error" else self.unknown
        for name in self.given("symmetric", "bipartite", "header"):
            setattr(self, name, as_flag(getattr(self, name), name))
        for name in self.given("nodes", "sources", "targets"):
            setattr(self, name, as_labels(getattr(self, name), name))
        for name in self.given("source", "target", "weight"):
            column = getattr(self, name)
            if not isinstance(column, str) and (name != "weight" or column is not False):
                setattr(self, name, _as_column(column, name))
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
        for name in self.given("sep", "comment", "encoding"):
            if not isinstance(getattr(self, name), str):
                raise TypeError(f"{name} must be a string, but is {getattr(self, name)!r}. Pass a string.")
        if self.sep is not None and (len(self.sep) != 1 or self.sep in '"\r\n'):
            raise ValueError(
                f"sep must be one character, and no quote or line end, but is {self.sep!r}. Pass ' ' for any "
                "run of spaces and tabs."
            )
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except LookupError:
                raise ValueError(
                    f"encoding must name a text encoding, but is {self.encoding!r}. Pass 'cp1252', say."
                ) from None
        skip: Any = self.skip_rows
        if skip is not None and is_scalar(skip):
            self.skip_rows = as_int(skip, "skip_rows", minimum=0)
        elif skip is not None:
            self.skip_rows = {as_int(line, "A line number in skip_rows", minimum=1) for line in skip}
        missing: Any = self.missing
        if missing is not None:
            self.missing = [missing] if isinstance(missing, str) or is_scalar(missing) else list(missing)
            if not all(isinstance(text, str) for text in self.missing):
                raise TypeError(f"missing must list strings, but is {missing!r}. Pass ['NA'], say.")

    def given(self, *names: str) -> list[str]:
        """Those of these arguments that the caller passed."""
        return [name for name in names if getattr(self, name) is not None]

    def refuse(self, kind: str, *names: str) -> None:
        """An argument that would be ignored is an error."""
        for name in self.given(*names):
            raise ValueError(
                f"{name}= does not apply to {kind}. Leave it out, or pass format= if the file is of another kind."
            )

    def allow(self, size: int, what: str) -> None:
        """Refuse a size that a file claims, before anything of that size is made."""
        if size > self.max_bytes:
            raise ValueError(
                f"{what} would take {format_bytes(min(size, 10**30))} or more, and the limit is "
                f"{format_bytes(self.max_bytes)}. If the file is sound, raise max_bytes={self.max_bytes}."
            )

    def allow_shape(self, shape: tuple[int, ...]) -> None:
        self.allow(8 * max(shape), f"One vector for a matrix of shape {shape}")


def _as_column(column: Any, name: str) -> int:
    try:
        return as_int(column, name, minimum=0)
    except TypeError:
        raise TypeError(
            f"{name} must be a column's name or its number from 0, but is {column!r}. For a list of node "
            "names, use sources= or targets=."
        ) from None
