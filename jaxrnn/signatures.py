"""What a user's function takes, and what to say when a call does not fit it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any

from jaxrnn.checks import shown

INPUT_NAMES = {"x", "xs", "input", "inputs"}
STATE_NAMES = {"state", "states", "h", "hx", "hidden", "carry"}


def keywords(function: Callable[..., Any], count: int, names: Collection[str]) -> dict[str, bool]:
    """Those of `names` that `function` takes after `count` arguments, each with whether it cannot do without."""
    return {
        parameter.name: parameter.default is Parameter.empty
        for index, parameter in enumerate(_parameters(function))
        if parameter.name in names
        and (
            parameter.kind is Parameter.KEYWORD_ONLY
            or (parameter.kind is Parameter.POSITIONAL_OR_KEYWORD and index >= count)
        )
    }


def takes_any(function: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether `function` declares *args, and whether it declares **kwargs."""
    kinds = {parameter.kind for parameter in _parameters(function)}
    return Parameter.VAR_POSITIONAL in kinds, Parameter.VAR_KEYWORD in kinds


def check_signature(name: str, function: Any, *arguments: str, optional: Collection[str] = ()) -> None:
    """Raises unless `function` can be called with `arguments`, and with those of `optional` that it declares."""
    expected = f"{name} must be a function of ({', '.join(arguments)})"
    if not callable(function):
        raise TypeError(f"{expected}, but is {shown(function)}.")
    if signature := _signature(function, follow_wrapped=False):  # a decorator may supply arguments
        try:
            signature.bind(*arguments, **keywords(function, len(arguments), optional))
        except TypeError:
            raise TypeError(f"{expected}, but takes ({', '.join(signature.parameters)}).") from None


def check_state_comes_first(name: str, step: Callable[..., Any]) -> None:
    """Raises if `step` is written in torch's order. With equal sizes, it would run and give other numbers."""
    match [parameter.name for parameter in _parameters(step)]:
        case [_, first, second, *_] if first in INPUT_NAMES and second in STATE_NAMES:
            raise TypeError(
                f"{name} is given the state and then the input, but takes ({first}, {second}). "
                "Exchange the two, and return (new_state, output)."
            )


def with_hint(method: Callable[..., Any], hint: Callable[[type], str]) -> Callable[..., Any]:
    """`method`, with `hint(its class)` after Python's message for arguments that do not fit it."""
    if hasattr(method, "hint"):
        return method

    @functools.wraps(method)
    def hinted(owner: Any, /, *args: Any, **options: Any) -> Any:
        try:
            return method(owner, *args, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # it comes from inside the method
                raise
            raise TypeError(f"{error}. {hint(owner if isinstance(owner, type) else type(owner))}") from None
        except dataclasses.FrozenInstanceError as error:
            error.add_note("A layer is immutable: declare its weights as fields, and draw them in a class method init.")
            raise

    vars(hinted)["hint"] = hint
    return hinted


def required(function: Callable[..., Any]) -> str:
    """The names of the arguments that `function` cannot do without."""
    return ", ".join(p.name for p in _parameters(function) if p.default is p.empty and p.kind < p.VAR_POSITIONAL)


def _signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except ValueError:  # some built-in functions tell none
        return None


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    signature = _signature(function)
    return list(signature.parameters.values()) if signature else []
