"""Which layout runs a call, on every backend: decided from the structure and the shapes, never by timing."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._util.modes import uses_tf32
from .._util.torch_private import plain_tensors
from ..pattern.algebra import joined_later
from ..pattern.forms import Assembled, Convolution, Kronecker, has_own_layout
from ..pattern.resident import Resident
from ..pattern.storage import Deferred, Listed, Placed, Runs, Store, are_ones
from ..pattern.structure import Structure
from .layouts import SMALL, Diagonals, Panels, find_diagonals, find_panels, panel_cost
from .plan import Kernels, Plan, Rates, Sizes
from .torch_layouts.blocks import BlockPlan, Blocks, find_blocks
from .torch_layouts.compound import Factor, KroneckerPlan, PartsPlan, Piece, SumPlan
from .torch_layouts.convolution import ConvolutionPlan
from .torch_layouts.fourier import FourierPlan, Stencil, find_stencil

# Runs need no memory for their terms. Another layout must be this much faster, and may take this many
# values, or this many a parameter.
MARGIN, SPARE_VALUES, SPARE_VALUES_PER_PARAM = 1.2, 1 << 24, 8
ROW_VALUES = 4  # planning compressed rows takes about as much memory as this many values a term
FEW_TERMS = 1 << 22
FEW_TAPS, FEW_CHANNELS = 16, 4  # up to these, runs beat an FFT and a convolution library
FOURIER = 3.0  # a step's transforms, for each n log₂ n, in terms of runs
WIDE_NODES = 16  # with this many features, rows serve listed terms well and no diagonals are sought


class Chooser:
    """One structure's plans on one backend and device. It must not refer to the structure, which owns it."""

    def __init__(self, structure: Structure, kernels: Kernels) -> None:
        self.terms, self.shape, self.n_params = structure.terms, structure.shape, structure.n_params
        self.n_terms, self.image, self.kernels = structure.n_terms, structure.image, kernels
        self.plans: dict[str, Plan] = {}
        self.bound: dict[tuple[Any, ...], Any] = {}  # for `calls.py`, by shape
        self.chosen: dict[tuple[Any, ...], Plan] = {}

    def plan(self, sizes: Sizes, x: Tensor) -> Plan:
        """Widths within an octave share a plan."""
        octave = (sizes.batch * sizes.features - 1).bit_length()
        key = (
            octave,
            sizes.features >= WIDE_NODES,
            x.dtype,
            x.is_cpu or uses_tf32(),
        )
        plan = self.chosen.get(key)
        if plan is None:
            name = self.layout_for(1 << octave, x.dtype, key[1])
            with plain_tensors():
                plan = self.plans.get(name) or self.plans.setdefault(
                    name, self.kernels.build(lambda: self._build(name))
                )
            self.chosen[key] = plan
        return plan

    def layout_for(self, width: int, dtype: torch.dtype = torch.float32, wide_nodes: bool = False) -> str:
        if isinstance(self.terms, Resident):
            return "resident"
        if (
            width == 1
            and isinstance(self.terms, Listed | Placed)
            and isinstance(self.store, Listed)
            and self.n_terms <= self.kernels.most_listed
            and 16 * self.shape[0] > self.n_terms
        ):
            return "listed"
        rates = self.kernels.rates(dtype)
        if self.n_terms >= (SMALL if rates else FEW_TERMS) and (name := self._named_form()):
            return name
        if rates is None:  # the reference backends keep to their definition for as long as it is feasible
            return "fourier" if self.n_terms >= FEW_TERMS and self.stencil else "rows"
        costs = self.costs(rates, width, wide_nodes)
        return min(costs, key=costs.__getitem__)

    def _named_form(self) -> str | None:
        """A builder's own form, where it is sure to win. Its terms then need not be listed at all."""
        form = self.terms
        if isinstance(form, Convolution) and (
            form.in_channels * form.out_channels > FEW_CHANNELS or max(form.strides) > 1
        ):
            return "convolution"
        if isinstance(form, Assembled):  # stencils on the same nodes add up to one
            on_one_image = form.in_runs and all(part.shape == self.shape for part, *_ in form.parts)
            return None if on_one_image and self.stencil is not None else "parts"
        return "kronecker" if isinstance(form, Kronecker) else None

    @cached_property
    def stencil(self) -> Stencil | None:
        wide = isinstance(self.store, Runs) and self.n_terms >= max(SMALL, FEW_TAPS * max(self.shape))
        return find_stencil(cast(Runs, self.store), self.shape, self.image) if wide else None

    @cached_property
    def blocks(self) -> Blocks | None:
        full = self.n_terms >= max(SMALL, 4 * self.shape[0])
        return find_blocks(self.store, self.shape, self.kernels.panel_style.fill) if full else None

    @cached_property
    def store(self) -> Store:
        return self.terms.joined() if isinstance(self.terms, Deferred | Resident) else self.terms

    @cached_property
    def diagonals(self) -> Diagonals | None:
        if isinstance(self.store, Listed) and 2 * self.n_terms >= self.shape[0] * self.shape[1]:
            return None  # half full: panels will do, and the search is slow
        found = find_diagonals(self.store)
        if found is None:
            return None
        n_values = self.n_params if found.slots is None else found.slots.size
        return found if self.kernels.sweeps_well(found.runs, n_values) else None

    @cached_property
    def panels(self) -> Panels | None:
        if self.n_terms < 16 * self.shape[0]:
            return None
        return find_panels(self.store, *self.shape, self.kernels.panel_style)

    def costs(self, rates: Rates, width: int, wide_nodes: bool = False) -> dict[str, float]:
        """The estimated time of a step in each layout that is possible."""
        n, untied = self.n_terms, self.n_terms == self.n_params
        in_order = untied and self.kernels.keeps_order(n, self.shape, width * rates.lane)
        reorder = 0 if in_order else rates.reorder if untied else 2 * rates.reorder
        lanes = width * rates.lane
        costs = {
            "rows": n * (rates.row + reorder + lanes * rates.row_term)
            + sum(self.shape) / 2 * lanes * rates.row_node
        }
        if self.stencil is not None:
            size = math.prod(self.stencil.lengths)
            transforms = (width + 1) * size * math.log2(size) * rates.run_term * max(rates.lane, 1) * FOURIER
            costs["fourier"] = (
                transforms + 4 * rates.call + lanes * self.stencil.rest.n_terms * rates.run_term
            )
            if n >= FEW_TERMS and costs["fourier"] < n * width * rates.blas:
                return {"fourier": costs["fourier"]}  # nothing else can win, and the searches are slow
        if self.blocks is not None:
            number, height, length = self.blocks
            each = (0 if untied and n == math.prod(self.blocks) else rates.reorder) + rates.panel_value
            costs["blocks"] = (
                number * (height * length * each + (height + 12) * (length + 12) * width * rates.blas)
                + 2 * rates.call
            )
        area = 0 if self.panels is None else self.panels.offsets[-1]
        if self.panels is not None:
            # A mask's θ is spread into its panels at about the speed of a copy.
            copied = untied and (n == area or isinstance(self.store, Listed))
            each = rates.panel_value + (0 if copied else rates.reorder) + width * rates.blas
            costs["panels"] = panel_cost(self.panels) * each + (2 + len(self.panels.blocks)) * rates.call
        if not (wide_nodes and isinstance(self.store, Listed)) and self.diagonals is not None:
            runs, slots = self.diagonals
            sweep = lanes * (runs.n_terms * rates.run_term + len(runs.length) * rates.run)
            costs["runs"] = (
                (sweep + (0 if slots is None else n * rates.reorder)) / MARGIN if n >= SMALL else 0
            )
            if area > max(SPARE_VALUES, SPARE_VALUES_PER_PARAM * self.n_params):
                del costs["panels"]
        if isinstance(self.store, Runs) and len(costs) > 1 and n * ROW_VALUES > SPARE_VALUES:
            del costs["rows"]
        return costs

    def _build(self, name: str) -> Plan:
        kernels, shape, n_params = self.kernels, self.shape, self.n_params
        if name == "resident":
            assert isinstance(self.terms, Resident)
            return kernels.resident(self.terms, shape, n_params)
        if name == "listed":
            return kernels.listed(self.store.listed(), shape, n_params)
        if name == "convolution":
            return ConvolutionPlan(cast(Convolution, self.terms), kernels.device)
        if name == "kronecker":
            form = cast(Kronecker, self.terms)
            factors = [Factor(Chooser(s, kernels).plan, s.shape, not k) for k, s in enumerate(form.factors)]
            return KroneckerPlan(
                factors[1 - form.fixed], factors[form.fixed], _is_identity(form.factors[form.fixed])
            )
        if name == "parts":
            return PartsPlan(self._pieces(cast(Assembled, self.terms)))
        if name == "fourier":
            assert self.stencil is not None
            plan, rest = (
                kernels.on_theta(FourierPlan(self.stencil), self.stencil.slots, n_params),
                self.stencil.rest,
            )
            return (
                SumPlan(plan, Chooser(Structure(shape, n_params, rest), kernels).plan)
                if rest.n_terms
                else plan
            )
        if name == "blocks":
            assert self.blocks is not None
            return kernels.on_theta(BlockPlan(self.blocks), self.blocks.slots(self.store), n_params)
        if name == "panels":
            assert self.panels is not None
            return kernels.on_theta(
                kernels.panels(self.panels, shape), self.panels.slots(self.store), n_params
            )
        if name == "runs":
            assert self.diagonals is not None
            runs, slots = self.diagonals
            if slots is None:
                return kernels.runs(runs, shape, n_params)
            return kernels.on_theta(kernels.runs(runs, shape, slots.size), slots, n_params)
        return kernels.rows(self.store, shape, n_params)

    def _pieces(self, form: Assembled) -> list[Piece]:
        """One for each part with a layout of its own, and one for all the others together."""
        parts = [part for part in form.parts if has_own_layout(part[0])]
        rest = joined_later([part for part in form.parts if not has_own_layout(part[0])])
        if rest.n_terms:
            parts.append((Structure(self.shape, self.n_params, rest), 0, 0, 0))
        choosers = {part: Chooser(part.mirror or part, self.kernels) for part, *_ in parts}
        return [
            Piece(
                choosers[part].plan,
                (slice(row, row + part.shape[0]), slice(col, col + part.shape[1])),
                slice(param, param + part.n_params),
                part.mirror is not None,
            )
            for part, row, col, param in parts
        ]


def _is_identity(s: Structure) -> bool:
    terms = s.store.listed()
    return (
        s.shape == (s.n_terms, s.n_terms)
        and s.distinct
        and are_ones(terms.coefs)
        and np.array_equal(terms.rows, terms.cols)
    )
