"""Error types for users' environments, and validation of their arguments, rewards and observations."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from grouplearn.plugins.tracebacks import build_plugin_error
from grouplearn.settings import ComponentSpec
from grouplearn.state import Array
from grouplearn.utils.errors import UsageError

MAX_PYTHON_SUM_SIZE = 48  # up to this array size, Python's sum is faster than NumPy
MAX_FLOAT32 = float(np.finfo(np.float32).max)  # replay buffers store float32, in which a larger value is infinite


class InvalidEnvError(UsageError):
    """The environment violates a requirement, so training on it would give incorrect results."""


class NonFiniteError(InvalidEnvError):
    """The environment returned NaN or an infinity."""


@contextmanager
def wrap_env_errors(env_spec: ComponentSpec) -> Iterator[None]:
    """Convert an exception raised before training into a short UsageError that names the environment `env_spec`."""
    name = env_spec.options["id"] if env_spec.kind in ("gym", "pettingzoo") else env_spec.kind
    try:
        yield
    except InvalidEnvError as error:
        raise UsageError(f"{name}: {error}") from error
    except UsageError:
        raise
    except Exception as error:
        raise build_plugin_error(f"{name} failed the environment check", error) from error


def validate_reward(reward: Any) -> float:
    """Return `reward` as a float. Raise InvalidEnvError unless it is a scalar that is finite in float32."""
    try:
        value = float(reward if isinstance(reward, (float, int)) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InvalidEnvError(f"The environment's reward is {reward!r}. It must be a scalar.") from None
    if not abs(value) <= MAX_FLOAT32:
        raise NonFiniteError(f"The environment's reward is {value}. It must be finite in float32.")
    return value


def validate_finite(name: str, values: Array) -> None:
    """Raise NonFiniteError if `values` contains NaN or an infinity. `name` identifies it in the message."""
    if values.size <= MAX_PYTHON_SUM_SIZE and math.isfinite(sum(values.ravel().tolist())):
        return
    is_finite = np.isfinite(values)
    if not is_finite.all():
        index = is_finite.argmin()
        raise NonFiniteError(
            f"The environment's {name} contains {values.flat[index]} at index {index}. It must be finite in float32."
        )


def build_shape_error(name: str, actual_shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> InvalidEnvError:
    """Return the error for the observation `name`, which has `actual_shape` instead of `expected_shape`."""
    return InvalidEnvError(
        f"The environment's {name} has shape {actual_shape}, but its space has shape {expected_shape}."
    )


def validate_boolean_arguments(
    constructor: Callable[..., object], arguments: Mapping[str, object], error_prefix: str
) -> None:
    """Raise a UsageError if `arguments` has a string for a boolean parameter of `constructor`.

    Python would treat a string such as 'no' as true. `error_prefix` precedes the parameter's name in the message.
    """
    parameters: dict[str, inspect.Parameter] = {}
    for function in reversed(constructor.__mro__) if inspect.isclass(constructor) else [constructor]:
        with suppress(ValueError):  # a built-in class has no signature
            parameters |= inspect.signature(function).parameters
    for name, value in arguments.items():
        if isinstance(value, str) and name in parameters:
            default, annotation = parameters[name].default, parameters[name].annotation
            is_annotated_boolean = annotation in (bool, "bool", bool | None, "bool | None")
            # An argument such as `mode: bool | str = False` accepts a string.
            if is_annotated_boolean or (isinstance(default, bool) and "str" not in str(annotation)):
                raise UsageError(
                    f"{error_prefix}{name}={value} is a string, but this argument is a boolean. Write true or false."
                )
