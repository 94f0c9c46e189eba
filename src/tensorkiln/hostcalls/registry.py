"""The table of host functions. A graph names them, so their names are part of the file format."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def host_function(function: Function) -> Function:
    """It takes arrays by position and options by keyword, and may raise `InputError`."""
    HOST_FUNCTIONS[function.__name__] = function
    return function
