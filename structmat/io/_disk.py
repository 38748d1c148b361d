"""Bytes from and to disk: bounded decompression, and writes that are all or nothing."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ._request import Request

# For each suffix, the module that handles it and how such a file starts.
_COMPRESSION = {
    ".gz": ("gzip", rb"\x1f\x8b\x08"),
    ".bz2": ("bz2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    ".xz": ("lzma", rb"\xfd7zXZ\x00"),
}
_PIECE = 1 << 18


def as_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"path must be a string or a Path, but is a {type(path).__name__}. Pass a file's name."
        )
    return Path(os.fsdecode(path)).expanduser()


def suffix_of(path: Path) -> str:
    """The suffix that names the format: `.mtx` for `A.MTX.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSION else path).suffix.lower()


def load(path: Path, request: Request) -> bytes:
    """A file's content, unpacked if it is compressed."""
    with path.open("rb") as file:
        request.allow(os.fstat(file.fileno()).st_size, "The file")
        data = b"".join(_pieces(file, request, "The file"))
    for name, magic in _COMPRESSION.values():
        if re.match(magic, data):
            module = importlib.import_module(name)
            try:
                with module.open(io.BytesIO(data)) as stream:
                    # Measured first, so that a file that unpacks to too much is refused without filling memory.
                    size = sum(map(len, _pieces(stream, request, "The unpacked file")))
                    stream.seek(0)
                    return stream.read(size)
            except (OSError, EOFError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
                raise ValueError(
                    f"The {name} data is damaged or cut short ({error}). Get the file again."
                ) from None
    return data


def _pieces(stream: IO[bytes], request: Request, what: str) -> Iterator[bytes]:
    size = 0
    while piece := stream.read(_PIECE):
        size += len(piece)
        request.allow(size, what)
        yield piece


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path` once it is whole. The suffix picks a compression."""
    final = path.resolve()  # a link keeps pointing at the file
    if not final.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    if final.exists() and not final.is_file():
        kind = IsADirectoryError if final.is_dir() else OSError
        raise kind(f"{path} exists and is not a regular file. Pass a file's name.")
    draft = final.with_name(f".structmat-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if final.exists():
                shutil.copymode(final, draft)
            with _compressing(file, path.suffix.lower()) as stream:
                yield stream
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)


def _compressing(file: IO[bytes], suffix: str) -> Any:
    if suffix not in _COMPRESSION:
        return contextlib.nullcontext(file)
    module = importlib.import_module(_COMPRESSION[suffix][0])
    if suffix == ".gz":  # without the draft's name and the time, so that equal matrices give equal files
        return module.GzipFile("", "wb", 6, file, mtime=0)
    return module.open(file, "wb")
