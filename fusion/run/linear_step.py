"""The step that runs a quantized Linear with its prologue and epilogue."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.operands import Epilogue, Prologue
from ...runtime import precompile
from ...runtime.backends import Backend
from ...runtime.call import Activations, Call
from ...runtime.dispatch import backend_for, fall_back
from ...runtime.replay import ReplayCache
from ...system.device import device_state
from ..graph import View
from ..host import Borrowed
from .steps import Frame, Step, buffers_in, shape_of


class _SharedActivations(NamedTuple):
    """Activations that a Linear leaves for others with the same input."""

    form: Hashable  # of the codes: their dtype, rotation and smoothing
    activations: Activations


class _Choice(NamedTuple):
    """How the step runs one kind of weight."""

    generation: object  # the device's, when the back end was chosen
    name: str
    backend: Backend
    code_dtype: torch.dtype | None
    rotation: int
    whole: ReplayCache  # the launches of both stages
    product: ReplayCache  # of the second alone


def kind_of(layer: Borrowed) -> Hashable:
    """All of a layer that replayed launches are compiled for. Other models of the family share a step."""
    _, codes, scale, _, smooth = layer.weight
    lora = layer.lora and (layer.lora.up.shape, layer.lora.up.dtype, layer.lora.down.dtype)
    dtypes = scale.dtype, smooth is None or smooth.dtype
    return layer.format_key, layer.weight_only, codes.stride(), dtypes, layer.bias is None, lora


class FusedLinear(Step):
    """Both the input and the output come in segments of rows, and each segment is a launch of its own.

    The weight is borrowed at every replay, so that it can be streamed and its LoRAs can change.
    """

    def __init__(
        self,
        part: int,
        inputs: list[tuple[slice, tuple[View, Prologue]]],
        outputs: list[tuple[slice, Epilogue]],
        result: View,
        device: torch.device,
    ) -> None:
        """Without `outputs`, it allocates and fills `result`: the Linear's own output."""
        self.part, self.inputs, self.outputs, self.result = part, inputs, outputs, result
        self.shared: int | None = None  # the buffer for `_SharedActivations`, if another step has the same input
        self._like = torch.empty(0, dtype=result.dtype, device=device)
        self.device = device
        self._choices: dict[Hashable, _Choice] = {}
        self._operands = buffers_in([work for _, work in (*inputs, *outputs)])
        self.creates = [] if outputs else [result.buffer]
        self.uses = [*self._operands, *self.creates]
        self.label = part, shape_of([work for _, work in (*inputs, *outputs)])

    @property
    def in_features(self) -> int:
        x, prologue = self.inputs[0][1]
        return x.shape[1] + (0 if prologue.head is None else prologue.head.shape[1])

    def share(self, buffer: int) -> None:
        self.shared = buffer
        self.uses.append(buffer)

    def _call(self, frame: Frame, layer: Borrowed, source: tuple[View, Prologue], epilogue: Epilogue) -> Call:
        x, prologue = frame.bind(source)
        bound = frame.bind(epilogue)._replace(bias=layer.bias)
        if epilogue.residual is not None and epilogue.residual == epilogue.out:
            bound = bound._replace(residual=bound.out)
        return Call(x, layer.weight, self.result.dtype, layer.lora, prologue, bound)

    def _segment_calls(self, frame: Frame, layer: Borrowed) -> list[Call]:
        """Calls that between them have every segment's prologue and epilogue."""
        epilogues = [epilogue for _, epilogue in self.outputs] or [Epilogue()]
        pairs = [(source, epilogues[0]) for _, source in self.inputs] + [(self.inputs[0][1], e) for e in epilogues[1:]]
        return [self._call(frame, layer, *pair) for pair in pairs]

    def precompile(self, frame: Frame) -> None:
        """Queue the compiles of this step and of the Linear unfused, for a frame of placeholders."""
        layer = self.borrow(frame)
        layer.give_back()
        for call in self._segment_calls(frame, layer):
            precompile.precompile_call(call, layer.weight_only, self.result.rows)
        unfused = precompile.plain_call(layer.weight, layer.bias, self.result.rows, self.result.dtype, self.device)
        precompile.precompile_call(
            unfused._replace(lora=layer.lora), layer.weight_only, self.result.rows, remember=False
        )

    def _choose(self, frame: Frame, layer: Borrowed) -> _Choice:
        """The best back end that passes its check for every segment."""
        calls = self._segment_calls(frame, layer)
        backends = set[tuple[str, Backend]]()
        while len(backends) != 1:  # they differ if one was given up on the way
            backends = {backend_for(call, layer.weight_only, self.result.rows) for call in calls}
        name, backend = backends.pop()
        code_dtype, rotation = backend.code_dtype(layer.weight.format), backend.rotation(layer.weight.format)
        generation = device_state(self.device).generation
        return _Choice(generation, name, backend, code_dtype, rotation, ReplayCache(), ReplayCache())

    def _empty(self, choice: _Choice, width: int) -> Activations:
        rows = self.result.rows
        values = self._like.new_empty((rows, width), dtype=choice.code_dtype)
        return Activations(values, None if choice.code_dtype is None else values.new_empty(rows, dtype=torch.float32))

    def _is_one_kernel(self, choice: _Choice) -> bool:
        """Whether the back end does the prologue in the product, and so leaves no activations to share."""
        return choice.backend.fused is not None and len(self.inputs) == 1 and len(self.outputs) <= 1

    def _launch(self, frame: Frame, layer: Borrowed, choice: _Choice, given: Activations | None, filled: bool) -> Any:
        """Quantize the input, into `given` if there is one and it is not `filled` already, and then multiply."""
        if self._is_one_kernel(choice):
            result = choice.backend.run(self._segment_calls(frame, layer)[0])
            return None if self.outputs else result.view(self.result.shape)
        calls = [self._call(frame, layer, source, Epilogue()) for _, source in self.inputs]
        if given is None and len(calls) == 1:
            given, filled = choice.backend.prepare(calls[0]), True
        activations = given or self._empty(choice, layer.weight.shape[1])
        if not filled:
            for (rows, _), call in zip(self.inputs, calls, strict=True):
                choice.backend.prepare(call, activations.rows(rows))
        if not self.outputs:
            return choice.backend.product(activations, calls[0]).view(self.result.shape)
        for rows, epilogue in self.outputs:
            choice.backend.product(activations.rows(rows), self._call(frame, layer, self.inputs[0][1], epilogue))
        return None

    def _run(self, frame: Frame, layer: Borrowed) -> Tensor | None:
        """The Linear's output, or None if epilogues have written it. A back end that fails gives way to the next."""
        (_, codes, scale, shape, smooth), key = layer.weight, kind_of(layer)
        choice = self._choices.get(key)
        if choice is None or choice.generation is not device_state(self.device).generation:
            choice = self._choices[key] = self._choose(frame, layer)
        given, filled = None, False
        if self.shared is not None and not self._is_one_kernel(choice):
            form = choice.code_dtype and (choice.code_dtype, choice.rotation, frame.smoothing.get(self.part))
            prepared = frame.buffers[self.shared]
            filled = prepared is not None and prepared.form == form
            if not filled:
                prepared = frame.buffers[self.shared] = _SharedActivations(form, self._empty(choice, shape[1]))
            given = prepared.activations
        operands = [codes, scale, smooth, layer.bias, *(layer.lora or ()), *(given or ())]
        operands += [frame.buffers[buffer] for buffer in self._operands]
        replays = choice.product if filled else choice.whole
        try:
            return replays.run(operands, lambda: self._launch(frame, layer, choice, given, filled))
        except Exception as error:
            if self.shared is not None:
                frame.buffers[self.shared] = None
            in_place = any(epilogue.out == epilogue.residual for _, epilogue in self.outputs)
            return fall_back(self.device, choice.name, error, functools.partial(self._run, frame, layer), in_place)

    def borrow(self, frame: Frame) -> Borrowed:
        return frame.host.borrow(frame.modules[self.part], self._like)

    def __call__(self, frame: Frame) -> None:
        self.run_with(frame, self.borrow(frame))

    def run_with(self, frame: Frame, layer: Borrowed) -> None:
        """Do the step with a layer from `borrow`, and give that back."""
        try:
            if layer.trial is not None:
                layer.trial.judge([self._call(frame, layer, source, Epilogue()) for _, source in self.inputs])
                layer = layer._replace(weight_only=layer.trial.weight_only)
            result = self._run(frame, layer)
        finally:
            layer.give_back()
        if result is not None:
            frame.buffers[self.result.buffer] = result
