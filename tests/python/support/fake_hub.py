"""A hub on this machine that holds one model, for the real client to talk to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants, file_download


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, monkeypatch, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches = {}
        """The folder of each."""
        self.fetched = []
        self.statuses = {}
        """What to answer for a file's name, or for "*". None is no answer at all."""
        self.closing = threading.Event()
        endpoint = f"http://127.0.0.1:{self.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # Older clients keep a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, name = map(unquote, self.path.partition("/resolve/")[2].partition("/"))
        branch = next((each for each in hub.branches if revision in (each, commit_of(each))), None)
        if (status := hub.statuses.get(name, hub.statuses.get("*", 200))) is None:
            hub.closing.wait()
        elif status != 200:
            self._answer(status, {})
        elif branch is None:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (file := hub.branches[branch] / name).is_file():
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(branch)})
        else:
            content = file.read_bytes()
            hub.fetched += [name] if self.command == "GET" else []
            self._answer(
                200, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit_of(branch)}, content
            )

    do_GET = do_HEAD

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
