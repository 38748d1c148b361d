"""Our own format: a pattern and θ in a safetensors file. docs/format.md describes it."""

from __future__ import annotations

import json
import zlib
from typing import IO

import torch
from torch import Tensor

from ..operator import Operator
from ..pattern import Pattern
from ..pattern.packing import MALFORMED, pack, unpack
from .request import Request

#: Version 2 is written only for a pattern that is stored as its `factors`.
FORMAT_VERSION = 2


def write(stream: IO[bytes], W: Operator) -> None:
    from safetensors.torch import save

    description, parts = pack(W.pattern._structure, W.pattern._metadata)
    tensors = {name: torch.frombuffer(bytearray(part), dtype=torch.uint8) for name, part in parts.items()}
    theta = W._values().detach().cpu().resolve_conj().resolve_neg()
    text = json.dumps(description | {"complex": theta.is_complex()})
    theta = torch.view_as_real(theta) if theta.is_complex() else theta
    tensors["theta"] = theta.clone(memory_format=torch.contiguous_format)
    version = FORMAT_VERSION if "factors" in description else 1
    metadata = {"structmat": str(version), "pattern": text, "crc32": checksum(text, tensors)}
    stream.write(save(tensors, metadata))


def checksum(description: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(description.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def read(data: bytes, request: Request) -> Operator:
    text, tensors = _open(data)
    try:
        description = json.loads(text)
        structure, metadata = unpack(description, lambda name: tensors[name].numpy().tobytes(), request.allow)
        n_terms = sum(factor.n_terms for factor in structure.factors())
        request.allow(n_terms, f"At one byte each, the pattern's {n_terms} terms")
        theta = torch.view_as_complex(tensors["theta"]) if description["complex"] else tensors["theta"]
        return Operator(Pattern._of(structure, metadata), theta)
    except MALFORMED as error:
        raise ValueError(
            f"The file does not follow format 1 or {FORMAT_VERSION} ({type(error).__name__}: {error}). Save the "
            "operator again with sm.write."
        ) from None


def _open(data: bytes) -> tuple[str, dict[str, Tensor]]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(data)
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"This is no safetensors file, or it is damaged or cut short ({error}). Get the file again."
        ) from None
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    if "structmat" not in metadata:
        raise ValueError(
            f"This safetensors file was not made by sm.write; it holds {sorted(tensors)[:8]}. Load a model's "
            "checkpoint with safetensors.torch.load_file."
        )
    if metadata["structmat"] not in ("1", str(FORMAT_VERSION)):
        raise ValueError(
            f"The file has format version {metadata['structmat']:.20}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade structmat."
        )
    text = metadata.get("pattern", "")
    if metadata.get("crc32") != checksum(text, tensors):
        raise ValueError("The file is damaged: its content does not match its checksum. Get the file again.")
    return text, tensors
