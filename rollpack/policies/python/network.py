"""`rollpack.Network`, which marks a torch module or a function as a policy that takes batches, and how that is run."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, get_args

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, one_line, require
from rollpack.policies.acting.model_outputs import LastOperation, ModelResult, actor_for, explained_mismatch
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.output_roles import is_q_network
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest, OutputKind


class Network:
    """A policy that maps a batch of observations to a batch of actions, or of their distributions.

    Give it to `rollpack.collect`, or return it from a `py:` factory. rollpack batches its input, and does the sampling
    and the exploring. It must draw no random numbers itself. If it gives several steps' actions at once, in the shape
    (batch, steps, ...), set the recipe key `chunk`. See docs/networks.md.

    Args:
        function_or_module: A torch module, which gets tensors, or any other callable, which gets NumPy arrays. It
            returns one array or tensor, or several in a tuple or a dict.
        outputs: "logits", "probabilities", "q_values", "gaussian", "squashed_gaussian", "actions" or "unit_actions".
            By default it is "actions" for continuous actions. For discrete ones, the network shows whether it
            gives "logits", "probabilities" or "q_values".
        state_size: If it is not 0, the network is recurrent. It is then called with a second argument, which has this
            many numbers for each row and starts as zeros. It returns the next state last, or under the key "state".
    """

    def __init__(
        self, function_or_module: Callable[..., Any], outputs: OutputKind | None = None, *, state_size: int = 0
    ) -> None:
        require(callable(function_or_module), f"A Network needs a module or a function, not {function_or_module!r:.80}")
        kinds = get_args(OutputKind)
        require(outputs is None or outputs in kinds, f"outputs is one of {', '.join(kinds)}, not {outputs!r:.80}")
        is_size = isinstance(state_size, Integral) and state_size >= 0
        require(is_size, f"state_size is a whole number, not {state_size!r:.80}")
        self._function = function_or_module
        self._outputs = outputs
        self._state_size = int(state_size)


def is_torch_module(value: Any) -> bool:
    """Whether this is a torch module. It never imports torch, since whoever made a module has done that."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def actor_of_network(network: Network, request: ActorRequest) -> NetworkActor:
    agree = None in (request.outputs, network._outputs) or request.outputs == network._outputs
    require(agree, f"The recipe says outputs = {request.outputs}, but the Network says {network._outputs}")
    request = replace(request, outputs=request.outputs or network._outputs)
    is_module = is_torch_module(network._function)
    model = (_ModuleModel if is_module else _FunctionModel)(network, request)
    actor = actor_for(model, request, model.last_operations())
    actor.uses_the_device = is_module
    return actor


class _FunctionModel:
    """Calls the function inside a `Network` with NumPy arrays."""

    def __init__(self, network: Network, request: ActorRequest) -> None:
        self.state_size = network._state_size
        name = getattr(network._function, "__name__", type(network._function).__name__)
        self.description = f"It is a Network around {name}."
        self._function = network._function
        self._request = request

    def __call__(self, inputs: Arrays) -> ModelResult:
        def converted(path: str, spec: Spec) -> Any:
            return spaces.decoded(inputs[path]) if spec.kind == "Text" else self._argument(inputs[path], spec)

        arguments = [spaces.map_columns(self._request.observation_space, "observations", converted)]
        if self.state_size:
            arguments.append(self._argument(inputs["state"], Spec((self.state_size,), inputs["state"].dtype)))
        try:
            with self._request.surroundings():
                result = self._call(arguments)
            outputs = {name: _as_array(value) for name, value in _by_name(result).items()}
        except Exception as error:
            raise explained_mismatch(f"it failed with {one_line(error)}", self.description, self._request) from error
        if not self.state_size:
            return ModelResult(outputs, None)
        state = outputs.pop("state" if "state" in outputs else list(outputs)[-1])
        if state.shape != inputs["state"].shape or not outputs:
            raise InputError(
                f"With state_size, a Network must also return its next state, of shape (rows, {self.state_size})."
            )
        return ModelResult(outputs, state.astype(np.float32))

    def last_operations(self) -> dict[str, LastOperation]:
        return {}

    def _argument(self, values: np.ndarray, spec: Spec) -> Any:
        return values.copy()  # The function may change what it is given.

    def _call(self, arguments: list[Any]) -> Any:
        return self._function(*arguments)


class _ModuleModel(_FunctionModel):
    """Calls a copy of the torch module inside a `Network`, with tensors on the device."""

    def __init__(self, network: Network, request: ActorRequest) -> None:
        import torch

        from rollpack.policies.runtime.on_torch import make_reproducible

        super().__init__(network, request)
        if request.device != "cpu":
            make_reproducible(request.tf32)
        # The caller's own module must stay in its mode, and on its device.
        module: Any = copy.deepcopy(network._function)
        self._function = module.to(request.device).eval()
        self._torch = torch
        dtypes = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        self._float_dtype = next(dtypes, torch.float32)

    def last_operations(self) -> dict[str, LastOperation]:
        """Watches one call, to see which outputs are the results of a tanh, a sigmoid or a linear layer."""
        from torch.overrides import TorchFunctionMode

        module: Any = self._function
        prefix = "q_net" if is_q_network(f"{type(module).__name__}.") else ""
        names_of_weights = {id(weight): name for name, weight in module.named_parameters(prefix)}
        results: list[tuple[LastOperation, np.ndarray]] = []

        class Watcher(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = func(*args, **kwargs or {})
                operator = getattr(func, "__name__", "").rstrip("_").title()
                if operator in ("Tanh", "Sigmoid", "Linear"):
                    weights = [names_of_weights[id(value)] for value in args if id(value) in names_of_weights]
                    results.append((LastOperation(operator, " ".join(weights)), _as_array(result).ravel()))
                return result

        with Watcher():
            outputs = self(random_inputs(self._request.observation_space, self.state_size, rows=1)).outputs
        # Where several steps have given the same numbers, the last one counts.
        return {
            name: last_operation
            for name, array in outputs.items()
            for last_operation, result in results
            if np.array_equal(array.ravel(), result)
        }

    def _argument(self, values: np.ndarray, spec: Spec) -> Any:
        dtype = self._torch.int64 if spec.kind in ("Discrete", "MultiDiscrete") else self._float_dtype
        # Frames travel to the device as bytes, and become floats there.
        if self._request.device != "cpu":
            return self._torch.tensor(np.ascontiguousarray(values), device=self._request.device).to(dtype)
        return self._torch.from_numpy(values.copy()).to(dtype)

    def _call(self, arguments: list[Any]) -> Any:
        with self._torch.no_grad():
            return self._function(*arguments)


def _by_name(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {str(name): value for name, value in result.items()}
    if hasattr(result, "_asdict"):
        return dict(result._asdict())
    return {f"output {position}": value for position, value in enumerate(trees.leaves(result, branches=(tuple,)))}


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    array = np.array(value)  # This is a copy, as a function may write into the same array at its next call.
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it returned {value!r:.80}, which is not an array of numbers")
    return array
