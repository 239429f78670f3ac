"""Refuses to be imported without the release of TRL that is tested."""

from importlib import metadata

# As in pyproject.toml, whose pin pip enforces only where the extra is asked for.
TESTED = "1.21.0"

_REMEDY = "pip install 'samebits[trl]'"

try:
    _installed = metadata.version("trl")
except metadata.PackageNotFoundError:
    raise ImportError(f"samebits.trl needs TRL: {_REMEDY}") from None

if _installed != TESTED:
    raise ImportError(f"samebits needs trl=={TESTED}, not {_installed}: {_REMEDY}")
