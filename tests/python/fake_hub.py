"""A hub that holds one model, in place of the client's two functions."""

import shutil
from types import SimpleNamespace

COMMIT = "0" * 40


def serve(monkeypatch, folder, cache):
    """Returns the list that the names of fetched files are added to."""
    fetched = []

    def model_info(_hub_id, revision):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file.name) for file in folder.iterdir()])

    def download(_hub_id, name, revision):
        assert revision == (None if name == "config.json" else COMMIT)
        fetched.append(name)
        (cache / COMMIT).mkdir(parents=True, exist_ok=True)
        return shutil.copy(folder / name, cache / COMMIT / name)

    monkeypatch.setattr("huggingface_hub.model_info", model_info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return fetched
