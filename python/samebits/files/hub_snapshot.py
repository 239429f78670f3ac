"""Named files of one commit of a model on the Hugging Face hub, in the hub client's cache."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from samebits.errors import InvalidArgument
from samebits.one_line import one_line

_DOWNLOADS_AT_ONCE = 8
_SECONDS_TO_ANSWER = 10
_NOT_FOUND = 404


class HubSnapshot:
    """It starts with config.json. Files are asked for by name: a listing has a tighter rate limit."""

    def __init__(self, hub_id: str, revision: str | None = None) -> None:
        self._hub_id = hub_id
        self._outage: Exception | None = None
        """Why the cache is all there is. The client alone would wait for minutes on each missing file."""
        try:
            url = huggingface_hub.hf_hub_url(hub_id, "config.json", revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
            self._outage = error
        with _without_progress():
            self.folder = self._download("config.json", revision).parent
        self.commit = self.folder.name

    def fetch(self, names: Iterable[str], show_progress: bool = False) -> None:
        _for_each(names, lambda name: bool(self._download(name, self.commit)), show_progress)

    def fetch_if_present(
        self, names: Iterable[str], show_progress: bool = False, *, must_know: bool = False
    ) -> bool:
        """Whether the commit has them all.

        Args:
            must_know: Refuse if the hub fails and the cache does not say. Otherwise the cache is trusted.
        """
        trusts_cache = self._outage and (not must_know or isinstance(self._outage, OfflineModeIsEnabled))

        def fetch_one(name: str) -> bool:
            cached = huggingface_hub.try_to_load_from_cache(self._hub_id, name, revision=self.commit)
            if cached is not None or trusts_cache:
                return isinstance(cached, str)  # The cache also remembers which files do not exist.
            try:
                self._download(name, self.commit)
            except InvalidArgument as error:
                if self._outage or _status_of(error) != _NOT_FOUND:
                    raise
                return False
            return True

        return _for_each(names, fetch_one, show_progress)

    def _download(self, name: str, revision: str | None) -> Path:
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self._hub_id, name, revision=revision, local_files_only=self._outage is not None
                )
            )
        except Exception as error:
            # The client wraps a refusal of the hub's in a message about its cache.
            cause = self._outage or (error.__cause__ if _status_of(error.__cause__) else error)
            failure = f"fetching its {name} from the hub failed: {one_line(cause) or type(cause).__name__}"
            raise InvalidArgument(f"{self._hub_id} is not a folder, and {failure}") from cause


def _status_of(error: BaseException | None) -> int | None:
    """Of the HTTP response behind an error."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status_of(error.__cause__)


def _for_each(names: Iterable[str], fetch_one: Callable[[str], bool], show_progress: bool) -> bool:
    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        with contextlib.nullcontext() if show_progress else _without_progress():
            return False not in list(pool.map(fetch_one, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _without_progress() -> Iterator[None]:
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
