"""Bytes and text from and to disk: bounded decompression, and writes that are all or nothing."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .request import Request, line_at, parsing

# For each suffix, the module that handles it and how such a file starts.
_COMPRESSION = {
    ".gz": ("gzip", rb"\x1f\x8b\x08"),
    ".bz2": ("bz2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    ".xz": ("lzma", rb"\xfd7zXZ\x00"),
}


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
    request.allow(size := path.stat().st_size, "The file")
    with path.open("rb") as file:
        data = file.read(size or request.max_bytes + 1)  # a pipe has no size
    request.allow(len(data), "The file")
    for name, magic in _COMPRESSION.values():
        if re.match(magic, data):
            with importlib.import_module(name).open(io.BytesIO(data)) as stream:
                with parsing(f"{name} data"):  # measured first, which fills no memory
                    size = stream.seek(request.max_bytes + 1)
                request.allow(size, "The unpacked file")
                stream.seek(0)
                return stream.read(size)
    return data


def decode(data: bytes, request: Request, errors: str = "strict") -> str:
    """The text, with `\\n` as its only line end, and without a Markdown fence around it."""
    advice = "If this is a text file, pass its encoding=, such as 'cp1252' for Excel in Western Europe."
    try:
        text = data.decode(request.encoding or json.detect_encoding(data), errors)
    except (UnicodeError, LookupError) as error:
        tried = request.encoding or "UTF-8, UTF-16 or UTF-32"
        raise ValueError(f"The file's text encoding is not {tried} ({error}). {advice}") from None
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise ValueError(f"Line {line} has a NUL character, so the file is damaged or is no text. {advice}")
    return re.sub(r"\A```\w*|(?<=\n)```\s*\Z", "", text) if text.startswith("```") else text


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
