"""Named files of one commit of a model on the Hugging Face hub, in the hub client's cache."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from samebits.errors import InvalidArgument
from samebits.one_line import one_line

_DOWNLOADS_AT_ONCE = 8


class HubSnapshot:
    """It starts with config.json. The client's own snapshots need listings that some mirrors lack."""

    def __init__(self, hub_id: str, revision: str | None = None) -> None:
        self._hub_id = hub_id
        try:
            siblings = huggingface_hub.model_info(hub_id, revision=revision).siblings or []
        except Exception:  # Offline, the cache is all there is. Fetching the config names any other cause.
            siblings = []
        self._listed = {sibling.rfilename for sibling in siblings}
        with _without_progress():
            self.folder = self._download("config.json", revision).parent

    def fetch_if_listed(self, names: Iterable[str], show_progress: bool = False) -> None:
        self.fetch(self._listed.intersection(names), show_progress)

    def fetch(self, names: Iterable[str], show_progress: bool = False) -> None:
        missing = [name for name in names if not (self.folder / name).is_file()]
        commit = self.folder.name
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            with contextlib.nullcontext() if show_progress else _without_progress():
                list(pool.map(lambda name: self._download(name, commit), missing))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _download(self, name: str, revision: str | None) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self._hub_id, name, revision=revision))
        except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
            failure = f"fetching its {name} from the hub failed: {one_line(error)}"
            raise InvalidArgument(f"{self._hub_id} is not a folder, and {failure}") from error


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
