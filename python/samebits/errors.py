class Error(Exception):
    """The base of everything that samebits raises. Its text is one line that names the cause."""


class InvalidArgument(Error, ValueError):
    """An argument, file or option was refused."""


class DeviceError(Error):
    """The GPU is missing, unsupported or out of memory, or its driver reported a failure."""
