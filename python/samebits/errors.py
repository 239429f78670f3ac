from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of everything that samebits raises. Its text is one line that names the cause."""


class InvalidArgument(Error, ValueError):
    """An argument, file or option was refused."""


class DeviceError(Error):
    """The GPU is missing, unsupported or out of memory, or its driver reported a failure."""


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    """Puts a name before the cause of a refusal."""
    try:
        yield
    except InvalidArgument as error:
        if name is None:
            raise
        raise InvalidArgument(f"{name}: {error}") from error
