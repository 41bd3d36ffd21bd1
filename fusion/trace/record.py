"""Recording a block by running its own Python on tensors that hold no data.

That costs no time or memory on the GPU, and leaves the real block and its arguments untouched. A block is refused if
it does anything that a replay would not repeat: reading a tensor's values, keeping a tensor, changing an argument or
attribute, drawing random numbers, or running Python from outside the host and its libraries. A patch that it is
given, or that is on one of its parts, is a leaf instead: see `leaves.py`.
"""

import abc
import contextlib
import enum
import functools
import gc
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...errors import first_line, quoted
from ..graph import Attention, Collection, Failed, Graph, Linear, Op, Parameter, Part, Unavoidable, Unsupported, View
from ..host import Host
from .arguments import ATOMS, Vocabulary
from .shadow import Start, Tree, named_tensors, other_attributes, shadow_tree
from .stand_ins import META, StandIns, contents
from .unread import Abort, Unread, use

PLAIN = ATOMS | {torch.layout, torch.memory_format, complex}
_TRUSTED = frozenset({"torch", "typing_extensions", *sys.stdlib_module_names})
_FUSION = __name__.removesuffix("trace.record")
_READS_VALUES = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero")


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _is_random(func: Any, arguments: dict[str, Any]) -> bool:
    without_dropout = "attention" in func.__name__ and not arguments.get("dropout_p")
    return torch.Tag.nondeterministic_seeded in func.tags and not without_dropout


def call_method(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


class Tracer(TorchDispatchMode):
    """Traces one call. Afterwards `code` has the host's functions that ran, each with the name of its module."""

    def __init__(self, host: Host, vocabulary: Vocabulary, device: torch.device) -> None:
        super().__init__()
        self._host, self._vocabulary, self._device = host, vocabulary, device
        self.code: dict[CodeType, str] = {}
        self._storages: list[Any] = []  # kept, so that no address is used twice
        self._weights: list[tuple[Tensor, Parameter | str]] = []  # each with its fetch, or why it must not be read
        self._results: list[weakref.ref[Tensor]] = []
        self._leaves: list[tuple[int, str]] = []  # the shadows' methods that are leaves now
        self._unsupported: tuple[type[Unsupported], str] | None = None
        self._stopped_in: frozenset[CodeType] = frozenset()

    def _start_graph(self) -> None:
        self._ops: list[Op] = []
        self._buffers: list[View] = []
        self._numbers: dict[int, int] = {}  # of buffers, by storage
        self._inputs: dict[int, int] = {}  # slots, by buffer
        self._unfetched: dict[int, Op | str] = {}  # for a buffer: its fetch, or why it must not be read
        self._parameters: set[int] = set()
        self._used: set[int] = set()
        self._fetched: dict[tuple[int, torch.dtype], dict[str, Tensor]] = {}

    def _graph(self, result: Any) -> Graph:
        inputs = tuple(entry for entry in self._inputs.items() if entry[0] in self._used)
        return Graph(self._device, inputs, tuple(self._buffers), tuple(self._ops), result)

    @abc.abstractmethod
    def _call_leaf(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A stand-in for the result of a call that is not recorded."""

    def _refuse(self, reason: str, kind: type[Unsupported] = Unavoidable) -> NoReturn:
        self._unsupported = self._unsupported or (kind, reason)
        raise Abort

    # Buffers and views

    def _adopt(self, tensor: Tensor) -> View:
        """Make a tensor's storage a new buffer."""
        self._numbers[storage_id(tensor)] = len(self._buffers)
        self._storages.append(tensor.untyped_storage())
        self._buffers.append(View(len(self._buffers), tuple(tensor.shape), tensor.stride(), 0, tensor.dtype))
        if tensor.storage_offset():
            self._refuse("one of its operators returns a part of a larger tensor")
        return self._buffers[-1]

    def _view(self, tensor: Tensor) -> View:
        buffer = self._numbers.get(storage_id(tensor)) if tensor.is_meta else None
        if buffer is None:
            self._refuse("it uses a tensor that is neither an argument nor one of its weights")
        if fetch := self._unfetched.pop(buffer, None):
            self._refuse(fetch) if isinstance(fetch, str) else self._ops.append(fetch)
        self._used.add(buffer)
        return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def _input(self, slot: int, shape: torch.Size, stride: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=META)
        buffer = self._adopt(tensor).buffer
        self._inputs[buffer] = slot
        if device != self._device:
            self._unfetched[buffer] = "its arguments are on several devices"
        return tensor

    def _adopt_weights(self) -> None:
        for tensor, fetch in self._weights:
            view = self._adopt(tensor)
            self._unfetched[view.buffer] = fetch if isinstance(fetch, str) else Op(fetch, (), (), (view,))
            self._parameters.add(view.buffer)

    def _encode(self, value: Any) -> Any:
        """A value as the graph holds it."""
        kind = type(value)
        if kind is not Unread and isinstance(value, Tensor):
            return self._view(value)
        if kind is torch.device:
            return self._device
        if kind in PLAIN:
            return value
        if kind is tuple:
            return tuple(map(self._encode, value))
        if origin := self._stand_ins.origin(value):
            return origin
        if kind is Unread:
            use(value, id)
        if kind is list:
            return Collection(list, self._encode(tuple(value)))
        if kind is dict:
            return Collection(dict, self._encode(tuple(value.items())))
        if isinstance(value, enum.Enum):
            return value
        self._refuse(f"it passes on or returns an object of the type {quoted(kind.__name__)}")

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """For the block's work. Garbage collection waits, or others' finalizers would be taken for the block's."""
        profiler, collecting = sys.getprofile(), gc.isenabled()
        gc.disable()
        sys.setprofile(self._watch)
        try:
            yield
        finally:
            sys.setprofile(profiler)
            if collecting:
                gc.enable()

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For the recorder's own work, inside the block's."""
        sys.setprofile(None)
        try:
            with torch.utils._python_dispatch._disable_current_modes():
                yield
        finally:
            sys.setprofile(self._watch)

    # What the block does

    def _watch(self, frame: FrameType, event: str, _: Any) -> None:
        """Sees each Python function before it runs."""
        if event != "call":
            return
        module = frame.f_globals.get("__name__") or "?"
        package = module.partition(".")[0]
        if package == self._host.package:
            self.code[frame.f_code] = module
            self._host.intercept(frame, self._attention)
        elif module.startswith("torch.nn.modules."):
            self.code[frame.f_code] = module
        elif package not in _TRUSTED and package not in self._host.libraries and not self._is_plumbing(module):
            function = f"{quoted(frame.f_code.co_name)} of {quoted(module)}"
            self._refuse(f"it calls {function}, which is not ComfyUI's", Unsupported)

    def _is_plumbing(self, module: str) -> bool:
        generated = module.startswith("namedtuple_")  # the constructor of any named tuple
        return generated or module.startswith(_FUSION) or module == type(self._host).__module__

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sys.setprofile(None)
        try:
            return self._operator(func, args, kwargs or {})
        except NotImplementedError:  # as for a copy to another device
            self._refuse(f"it reads a tensor's values ({func})")
        except Exception as error:  # the block might catch it, and go on another way than it really does
            self._refuse(f"{func} cannot be recorded ({first_line(error)})", Failed)
        finally:
            sys.setprofile(self._watch)

    def _operator(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in _READS_VALUES:
            self._refuse("it reads a tensor's values")
        if torch.is_autocast_enabled(self._device.type):
            self._refuse("it runs under autocast", Unsupported)
        if name == "lift_fresh" and args[0].is_cpu and args[0].dim() == 0:  # a Python number, made a tensor
            func, args, kwargs = torch.ops.aten.scalar_tensor.default, (args[0].item(),), {"dtype": args[0].dtype}
            kwargs["device"] = META
        elif "device" in kwargs and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(args)):
            kwargs = {**kwargs, "device": META}
        encoded_args, encoded_kwargs = self._encode(args), self._encode(tuple(kwargs.items()))
        result = func(*args, **kwargs)

        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        changed = [named.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        mutated = tuple(self._view(leaf) for leaf in tree_leaves(changed) if isinstance(leaf, Tensor))
        if torch.Tag.inplace_view in func.tags:
            mutated = ()
        if any(view.buffer in self._parameters for view in mutated):
            self._refuse("it changes one of its weights")
        results = list(result) if isinstance(result, tuple | list) else [result]
        created = tuple(map(self._result, results))
        if any(created) or mutated:
            if _is_random(func, named):
                self._refuse("it draws random numbers")
            self._ops.append(Op(func, encoded_args, encoded_kwargs, created, mutated))
        return result

    def _result(self, value: Any) -> View | None:
        """The new buffer that an operator's result is, if it is no view of an old one."""
        if not isinstance(value, Tensor):
            return None
        if not value.is_meta:
            self._refuse("it reads a tensor's values")
        buffer = self._numbers.get(storage_id(self._stand_ins.track(value)))
        if buffer not in self._parameters and buffer not in self._inputs:
            self._results.append(weakref.ref(value))
        return self._adopt(value) if buffer is None else None

    def _host_call(self, target: Any, args: tuple, kwargs: dict[str, Any], result: Tensor) -> Tensor:
        encoded = self._encode(args), self._encode(tuple(kwargs.items()))
        self._ops.append(Op(target, *encoded, (self._result(result),)))
        return result

    def _linear(self, target: Linear, width: int, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(input) is Unread:
            return use(input, Part(target.part), input, *args, **kwargs)
        with self._unwatched():
            target = Linear(target.part, False) if args or kwargs else target
            return self._host_call(target, (input, *args), kwargs, input.new_empty((*input.shape[:-1], width)))

    def _attention(self, describe: Callable[[], Attention], args: tuple, kwargs: dict[str, Any]) -> Tensor:
        with self._unwatched():
            call, (q, k, v) = describe(), args[:3]
        for unread in (x for x in (q, k, v) if type(x) is Unread):
            return use(unread, call.function, *args, **kwargs)
        with self._unwatched():
            if not call.split_input and v.dim() == 4 and v.stride(2) == v.shape[3] * v.stride(3):
                v = v.flatten(2)  # SD3 leaves the heads of its values apart
                args = (q, k, v, *args[3:])
            if any(x.dim() != 3 + call.split_input for x in (q, k, v)):
                self._refuse("its attention has inputs of an unknown shape")
            dim = v.shape[-1] if call.split_input else v.shape[-1] * q.shape[-1] // k.shape[-1] // call.heads
            result = q.new_empty((len(q), q.shape[-2], call.heads, dim))
            result = result.transpose(1, 2) if call.split_output else result.flatten(2)
            return self._host_call(call, args, kwargs, result)

    def _fetch(self, part: int, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        """Stands in for the host's patches on a weight or a bias. One fetch serves both."""
        with self._unwatched():
            if (part, tensor.dtype) not in self._fetched:
                shapes = {key: getattr(module, key, None) for key in ("weight", "bias")}
                made = {key: tensor.new_empty(like.shape) for key, like in shapes.items() if like is not None}
                created = tuple(self._adopt(made[key]) if key in made else None for key in shapes)
                self._parameters.update(view.buffer for view in created if view)
                self._ops.append(Op(Parameter(part, None), (), (), created))
                self._fetched[part, tensor.dtype] = {key: self._stand_ins.track(x) for key, x in made.items()}
            return self._fetched[part, tensor.dtype][name]

    # One recording

    def _furnish(self, part: int, path: str, module: nn.Module, shadow: nn.Module) -> None:
        """Give a shadow its tensors, and its attributes that are not constants."""
        for name, real in named_tensors(module).items():
            tensor = None if real is None else torch.empty(real.shape, dtype=real.dtype, device=META)
            (shadow._parameters if name in module._parameters else shadow._buffers)[name] = tensor  # type: ignore[assignment]
            if tensor is not None:
                plain = type(real) in (Tensor, nn.Parameter)
                fetch = Parameter(part, name) if plain else f"it reads the quantized weight of {quoted(path)}"
                self._weights.append((tensor, fetch))
        if self._host.manages(module):
            vars(shadow).update(self._host.stand_in_attributes(functools.partial(self._fetch, part, module)))
        else:
            for name in other_attributes(module, shadow):
                vars(shadow)[name] = self._stand_ins.unread(name, self._vocabulary.attributes)

    def _set_variables(self, names: Sequence[tuple[int, str]], values: tuple) -> None:
        for (part, name), value in zip(names, values, strict=True):
            vars(self._shadows[part])[name] = value

    def _set_leaves(self, leaves: Sequence[tuple[str, str]]) -> None:
        """Make these methods the shadows' only leaves. See `Tree.leaves`."""
        for part, name in self._leaves:
            del vars(self._shadows[part])[name]
        self._leaves = [(self._paths.index(path), name) for path, name in leaves if path in self._paths]
        for part, name in self._leaves:
            vars(self._shadows[part])[name] = functools.partial(self._call_leaf, call_method, Part(part), name)

    def _state(self) -> list[Any]:
        """All that the block could change."""
        modules = (state for shadow in self._shadows for state in (vars(shadow), shadow._parameters, shadow._buffers))
        containers = (*self._stand_ins.containers, *self._stand_ins.cells, *modules)
        return [item for container in containers for item in contents(container)]

    def _require_unchanged(self) -> None:
        state = self._state()
        if len(state) != len(self._first_state) or not all(map(operator.is_, state, self._first_state)):
            self._refuse("it changes one of its arguments or attributes")

    def _trace(self, tree: Tree, modules: tuple[nn.Module, ...], method: str, start: Start) -> Graph | None:
        """The graph that the call ends with; None if it was cut short.

        The key describes the call's positional and keyword arguments, and the values of the variables.
        """
        self._start_graph()
        self._paths = tree.paths
        self._shadows = shadows = shadow_tree(tree, modules)
        self._stand_ins = StandIns(self._vocabulary, shadows, self._input, self._call_leaf)
        args, keywords, variables = self._stand_ins.build(start.key)
        for part, (module, shadow) in enumerate(zip(modules, shadows, strict=True)):
            self._furnish(part, tree.paths[part], module, shadow)
        self._adopt_weights()
        self._set_variables(start.variables, variables)
        for part, quantized in tree.quantized.items():
            target = Linear(part, quantized, part in tree.patched_linears)
            width = vars(modules[part])["out_features"]
            vars(shadows[part])["forward"] = functools.partial(self._linear, target, width)
        self._set_leaves(start.leaves)

        self._first_state = self._state()
        try:
            return self._run(getattr(shadows[0], method), args, dict(keywords))
        except (Abort, Exception) as error:
            self._stopped_in = frozenset(frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
            if isinstance(error, Exception):
                self._unsupported = self._unsupported or (Failed, f"it cannot be recorded ({first_line(error)})")
            return None
        finally:
            for code in self.code:
                self._vocabulary.attributes.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))

    def _run(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Graph:
        with self, self._watched():
            returned = forward(*args, **kwargs)
        graph = self._graph(self._encode(returned))
        self._require_unchanged()
        del returned, self._first_state
        self._stand_ins.release()
        if any(alive() is not None for alive in self._results):
            self._refuse("it keeps a tensor for later")
        return graph

    def _raise_refusal(self) -> None:
        if unknown := self._stand_ins.unknown:
            if unknown.__module__.partition(".")[0] == self._host.package:
                raise Unavoidable(f"it uses an object from outside it (a {quoted(unknown.__name__)})", self._stopped_in)
            raise Unsupported(f"it uses another node's object (a {quoted(unknown.__name__)})")
        if self._unsupported:
            kind, reason = self._unsupported
            raise kind(reason, self._stopped_in)
