"""Gives one model a method of its own, and leaves its class alone."""

import weakref
from collections.abc import Callable
from typing import Any


class OwnMethod:
    """Unlike a bound method it makes no cycle, so the model's memory is freed with its last reference."""

    def __init__(self, function: Callable[..., Any], model: object) -> None:
        self._function = function
        self._model = weakref.ref(model)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(self._model(), *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnMethod, (self._function, self._model())  # A copy of the model gets its own.
