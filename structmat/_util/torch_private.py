"""Every private torch name that structmat uses, each with its reason.

None is looked up at import, so a rename in torch breaks one feature and not `import structmat`.
`tests/util/test_torch_private.py` checks each one's behaviour, and that no other file has any.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

T = TypeVar("T")
Decision = TypeVar("Decision", bound=tuple[Any, ...])
FormTest = Callable[..., bool]
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_AS_IT_IS = contextlib.nullcontext()


def only_reverse_mode() -> bool:
    """No forward mode and no `torch.func`, so the cheap kind of `autograd.Function` will do."""
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def under_dispatch_mode() -> bool:
    """A mode such as `FakeTensorMode` must see each operation, so the dispatcher cannot be skipped."""
    C = torch._C
    return C._len_torch_dispatch_stack() > 0 or C._dispatch_tls_is_dispatch_key_included(
        C.DispatchKey.PreDispatch
    )


def runs_plainly(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors with memory, and nothing but autograd's reverse mode is watching.

    Many calls ask this, so it is one function.
    """
    if is_dynamo_compiling():
        return False
    C = torch._C
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta or not C._has_storage(tensor):
            return False
    return forward_ad._current_level < 0 and not (
        C._are_functorch_transforms_active() or under_dispatch_mode() or C._is_tracing()
    )


def form_test(*tensors: Tensor) -> FormTest | None:
    """Dynamo's guard for tensors of this form, which must be distinct. There is none unless they run plainly.

    A tensor's *form* is its type, dtype, device, sizes, strides, flags and need of a gradient, with the state of
    autocast, inference mode, tracing and `torch.func`. On a torch without that guard, each call decides anew.
    """
    if not runs_plainly(*tensors) or len(set(map(id, tensors))) < len(tensors):
        return None
    guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    return guard and guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def decided(decisions: Sequence[Decision], *tensors: Tensor) -> Decision | None:
    """The decision whose first item, a `form_test`, these tensors pass. If there is one, they run plainly."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack():
        return None
    for tensor in tensors:
        if tensor.is_nested:  # the guard would ask for its strides, and abort the process
            return None
    for decision in decisions:
        if decision[0](*tensors):
            return decision
    return None


def has_storage(tensor: Tensor) -> bool:
    """A transform's wrapper has the type `Tensor`, but no memory for a kernel to read."""
    return torch._C._has_storage(tensor)


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` is mapping this tensor, of which no pattern can then be made."""
    return torch._C._functorch.is_batchedtensor(tensor)


def is_grads_batched(tensor: Tensor) -> bool:
    """`autograd.grad(is_grads_batched=True)` batches in an older way, which only operators support."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Forward mode makes zero tangents that have no memory."""
    return tensor._is_zerotensor()


def forward_mode_on() -> contextlib.AbstractContextManager[Any]:
    """torch turns forward mode off around a `jvp` rule, which would hide it from an outer level."""
    return forward_ad._set_fwd_grad_enabled(True)


def version(tensor: Tensor) -> int:
    """The count of changes in place. Only raising it is public."""
    return tensor._version


def changes(tensor: Tensor) -> int | None:
    """As `version`, or `None` for an inference tensor, which counts none."""
    return None if tensor.is_inference() else tensor._version


def tensor_without_memory(kind: Any, shape: Any, like: Tensor) -> Any:
    """An instance of a subclass that answers `__torch_dispatch__`, also when that asks for its device.

    Inside it is a meta tensor, so `other.data = it` raises. Otherwise `other` would be left with a null pointer.
    """
    meta = torch.device("meta")
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=meta, dispatch_device=True)


def without_subclasses() -> contextlib.AbstractContextManager[Any]:
    """Inside it, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def map_tensors(kind: type[T], function: Callable[[T], Any], nest: Any) -> Any:
    """For the arguments and results of torch's functions, however they are nested."""
    return torch.utils._pytree.tree_map_only(kind, function, nest)


def writes(operator: Any) -> bool:
    """Whether one of the dispatcher's operators changes an argument."""
    return bool(operator._schema.is_mutable)


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself. The base outlives a temporary view."""
    return tensor if tensor._base is None else tensor._base


def stored_entries(coo: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public methods need `coalesce`, which trusts indices that we must check."""
    return coo._indices(), coo._values()


def plain_tensors() -> contextlib.AbstractContextManager[None]:
    """Tensors made here are fit to keep: not fake, traced, wrapped by `torch.func` or inference-only."""
    C = torch._C
    watched = (
        C._len_torch_dispatch_stack()
        or C._is_torch_function_mode_enabled()
        or C._are_functorch_transforms_active()
        or C._is_tracing()
        or torch.is_inference_mode_enabled()
        or torch.compiler.is_compiling()
    )
    return _unwatched() if watched else _AS_IT_IS


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    tracing = torch._C._get_tracing_state()
    if tracing:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with (
            torch.utils._python_dispatch._disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),
        ):
            yield
    finally:
        if tracing:
            torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def run_while_tracing(function: Callable[..., T]) -> Callable[..., T]:
    """Have Dynamo call `function` rather than trace it: `assume_constant_result`, without its 2 s import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: Any, reason: str) -> Any:
    """`torch.compiler.disable`, without its 2 s import and with no cost per call."""
    if not hasattr(function, "__wrapped__"):  # a wrapper shares its code with other functions
        with contextlib.suppress(AttributeError):
            frames = torch._C._dynamo.eval_frame
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
            function._torchdynamo_disable, function._torchdynamo_disable_msg = True, reason
            return function
    return torch.compiler.disable(function, reason=reason)


def depends_on_traced_input(tensor: Tensor) -> bool:
    """Whether a program is being recorded in which this tensor may change with the inputs."""
    if under_dispatch_mode():  # make_fx and torch.export
        from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

        mode = get_proxy_mode()
        return mode is not None and has_proxy_slot(tensor, mode.tracer)
    if not torch.jit.is_tracing():
        return False
    seen, new = set(), {torch._C._get_value_trace(tensor).node()}  # type: ignore[attr-defined]
    while new:
        seen.add(node := new.pop())
        # Views of a result and changes in place, whose schemas have `Tensor(a`, may write to it.
        uses = [use.user for value in node.outputs() for use in value.uses() if use.offset == 0]
        new |= {user for user in uses if "Tensor(a" in user.schema()} - seen
        new |= {value.node() for value in node.inputs()} - seen
    return any(node.kind() == "prim::Param" for node in seen)


@run_while_tracing
def trace_name() -> str:
    """Names the graph being traced, to tell what was made in it from what came from outside."""
    return str(torch._guards.CompileContext.current_compile_id())


@run_while_tracing
def last_node_is_only_read() -> bool:
    """Whether the trace leaves the tensor that it computed last as it is, and hands it out only if it must.

    That is known only at its end. If not, the trace starts again, and is then told so here.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tx = InstructionTranslator.current_tx()
    graph, notes = tx.output.current_tracer.graph, vars(tx.speculation_log)  # the log outlives a restart

    def memory(node: Any) -> Any:
        value = node.meta.get("example_value")
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        return torch.func.debug_unwrap(value).untyped_storage() if is_dense else None

    watched = memory(next(iter(reversed(graph.nodes))))

    def check() -> None:
        aliases = [node for node in graph.nodes if memory(node) is watched]
        escapes = not tx.one_graph and any(user.op == "output" for node in aliases for user in node.users)
        is_written = any(changes(node.meta["example_value"]) for node in aliases)
        if (escapes or is_written) and "is_not_only_read" not in notes:
            notes["is_not_only_read"] = True
            tx.speculation_log.clear()
            raise RestartAnalysis(restart_reason="structmat hands out a layer's weight outside the graph")

    tx.output.cleanup_hooks.insert(0, check)  # they run backwards, and the others restore torch's state
    return "is_not_only_read" not in notes


def reflected_matmul(right: Any, left: Any) -> Any:
    """As `Tensor.__rmatmul__`, which Dynamo cannot trace while a default device is set."""
    return torch.matmul(left, right)


@run_while_tracing
def keep_operand_order() -> bool:
    """Dynamo turns `W @ x` into the reflected method on `(x, W)`, but has none listed for `@`.

    It then passes `matmul(x, W)`, which would silently give `x @ W`. So the missing method is listed, once,
    and the trace starts again. A torch without that table fails here rather than guess the order.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP

    if operator.matmul not in BUILTIN_TO_TENSOR_RFN_MAP:
        BUILTIN_TO_TENSOR_RFN_MAP[operator.matmul] = reflected_matmul
        InstructionTranslator.current_tx().speculation_log.clear()
        raise RestartAnalysis(restart_reason="structmat listed the reflected form of @")
    return True


def backward_pass_id() -> int:
    """Tells apart the backward passes that run over one graph, nested or in several threads."""
    return torch._C._current_graph_task_id()


def will_run(node: Any) -> bool:
    """Whether this backward pass reaches `node`. `needs_input_grad` is true even where it does not."""
    return torch._C._will_engine_execute_node(node)


def saved_tensors_are_hooked() -> bool:
    """Under activation checkpointing or offloading, nothing large may be kept beside the saved tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _call_matmul(builtin: Any, tx: Any, a: Any, b: Any) -> Any:
    ours = isinstance(a, torch._dynamo.variables.UserDefinedObjectVariable) and isinstance(
        a.value, TracedMatmul
    )
    return a.call_method(tx, "__matmul__", [b], {}) if ours else None


class _AddsMatmulRule:
    def __get__(self, *_: Any) -> None:
        if torch._guards.TracingContext.try_get() is not None:
            builtin = torch._dynamo.variables.BuiltinVariable
            if not hasattr(builtin, "call_matmul"):
                builtin.call_matmul = _call_matmul  # type: ignore[attr-defined]
                builtin.call_function_handler_cache.clear()
        raise AttributeError("__dataclass_fields__")


class TracedMatmul:
    """A base for objects between which `torch.compile` traces `@`, for which Dynamo has no rule of its own.

    No code of ours runs in `A @ B` before that rule is needed. But Dynamo asks of each object that it meets
    whether it is a dataclass, so the rule is added then, and only in a process that compiles such an object.
    """

    __dataclass_fields__ = _AddsMatmulRule()
