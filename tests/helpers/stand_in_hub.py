"""A small Hugging Face Hub on loopback, with commits, branches and failures. See the fixture `hub`.

The libraries read HF_ENDPOINT and their caches' places when they are imported, so `connect` also
puts these into their constants. It refuses any connection that would leave the machine.
"""

import hashlib
import json
import os
import re
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import forkserver
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pytest
import transformers

from helpers.processes import Process, run_cli

LOOPBACK = "127.0.0.1"
_NAME = r"(?P<name>[^/]+/[^/]+)"
_API = re.compile(
    rf"/api/(?P<kind>model|dataset)s/{_NAME}"
    r"(/(?P<action>revision|tree|paths-info)/(?P<revision>[^/]+)(/(?P<path>.+))?)?"
)
_FILE = re.compile(
    rf"/((?P<kind>dataset)s/)?{_NAME}/(?P<action>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"
)


@dataclass
class Fault:
    pattern: str  # of a request's path
    status: int | None  # None never answers
    times: float
    headers: dict


class StandInHub:
    def __init__(self, home, patch):
        self.is_mirror = False  # which answers a plain 404 for an absent file
        self.requests = []  # each as "METHOD /path"
        self.faults = []
        self.commits = {}  # the files, by repository and commit
        self.branches = {}  # the commit, by repository and branch
        self.has_stopped = threading.Event()
        self._home = home
        self._patch = patch
        self._server = ThreadingHTTPServer((LOOPBACK, 0), _Handler)
        self._server.hub = self
        self.url = f"http://{LOOPBACK}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._caches = 0
        self.empty_caches()

    def push(self, repository, files, branch="main"):
        """Commit a folder, or contents by name, and return the commit. None deletes a file.

        A data set's repository is `datasets/OWNER/NAME`.
        """
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        parent = self.branches.get((repository, branch))
        tree = self.commits.get((repository, parent), {}) | files
        commit = _hash(f"{self.url} {len(self.commits)}".encode())
        self.commits[repository, commit] = {
            name: content.encode() if isinstance(content, str) else content
            for name, content in tree.items()
            if content is not None
        }
        self.branches[repository, branch] = commit
        return commit

    def fail(self, pattern, status, times=float("inf"), headers=None):
        self.faults.append(Fault(pattern, status, times, headers or {}))

    def stall(self, pattern=""):
        self.fail(pattern, status=None)

    def downloads(self):
        """Return the names of the files whose content was asked for."""
        files = [request for request in self.requests if re.match("GET .*/resolve/", request)]
        return {_FILE.fullmatch(request.removeprefix("GET "))["path"] for request in files}

    def empty_caches(self):
        """Go on as another machine would."""
        self._caches += 1
        connect(self._patch, self.url, self._home / str(self._caches))

    def go_offline(self):
        self._patch.setenv("HF_HUB_OFFLINE", "1")
        connect(self._patch, self.url, self._home / str(self._caches))

    def stop(self):
        """Refuse connections from now on."""
        if not self.has_stopped.is_set():
            self.has_stopped.set()
            self._server.shutdown()
            self._server.server_close()

    def start(self, *words, env=None):
        """Start `loomtrain WORDS` in a process that knows only this Hub."""
        return Process(_run_connected, [str(word) for word in words], env=env)

    def command(self, *words, status=0):
        result = self.start(*words).wait()
        assert result.status == status, result.output
        return result.output


@contextmanager
def serving(home):
    # Were it first started in here, every later test's process would inherit this Hub.
    forkserver.ensure_running()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        strangers = _allow_only_loopback(patch)
        hub = StandInHub(home, patch)
        try:
            yield hub
        finally:
            hub.stop()
            huggingface_hub.close_session()
    assert not strangers


def connect(patch, url, home):
    """Point the libraries at a Hub, and at the caches in `home`."""
    variables = {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_DATASETS_CACHE": str(home / "datasets"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "NO_PROXY": LOOPBACK,
    }
    for name, value in variables.items():
        patch.setenv(name, value)

    is_offline = "HF_HUB_OFFLINE" in os.environ
    client = huggingface_hub.constants
    patch.setattr(client, "ENDPOINT", url)
    file_url = url + "/{repo_id}/resolve/{revision}/{filename}"
    patch.setattr(client, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
    patch.setattr(client, "HF_HUB_CACHE", str(home / "hub"))
    patch.setattr(client, "HF_HUB_OFFLINE", is_offline)
    patch.setattr(client, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    patch.setattr(client, "HF_HUB_DISABLE_TELEMETRY", True)
    patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    patch.setattr(transformers.utils.hub.hf_api(), "endpoint", url)
    patch.setattr(datasets.config, "HF_ENDPOINT", url)
    patch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
    patch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", home / "datasets/downloads")
    patch.setattr(datasets.config, "HF_HUB_OFFLINE", is_offline)
    # These two would make `datasets` contact other hosts.
    patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    huggingface_hub.close_session()
    huggingface_hub.HfFileSystem.clear_instance_cache()


def _allow_only_loopback(patch):
    """Return a list of the other hosts that are asked for. None of them is looked up."""
    strangers = []
    look_up = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host not in (LOOPBACK, "localhost", None):
            strangers.append(host)
            raise socket.gaierror(f"{host} is not the stand-in Hub")
        return look_up(host, *arguments, **options)

    patch.setattr(socket, "getaddrinfo", getaddrinfo)
    for name in list(os.environ):
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            patch.delenv(name)
    return strangers


def _run_connected(words):
    patch = pytest.MonkeyPatch()
    strangers = _allow_only_loopback(patch)
    connect(patch, os.environ["HF_ENDPOINT"], Path(os.environ["HF_HOME"]))
    status = run_cli(words)
    assert not strangers
    return status


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        hub.requests.append(f"{self.command} {path}")
        for fault in hub.faults:
            if fault.times and re.search(fault.pattern, path):
                fault.times -= 1
                if fault.status is None:
                    return hub.has_stopped.wait()
                return self.send(fault.status, headers=fault.headers)

        route = _API.fullmatch(path) or _FILE.fullmatch(path)
        if route is None:
            return self.send(404)
        repository = f"datasets/{route['name']}" if route["kind"] == "dataset" else route["name"]
        if (repository, "main") not in hub.branches:
            return self.refuse("RepoNotFound", "Repository not found")
        revision = unquote(route["revision"] or "main")
        commit = hub.branches.get((repository, revision), revision)
        if (repository, commit) not in hub.commits:
            return self.refuse("RevisionNotFound", f"Invalid rev id: {revision}")
        return self.answer(route, commit, hub.commits[repository, commit])

    do_HEAD = do_POST = do_GET

    def answer(self, route, commit, files):
        path = unquote(route["path"] or "")
        if route["action"] == "resolve":
            return self.send_file(files.get(path), commit)
        if route["action"] == "tree":
            return self.send_tree(files, path)
        if route["action"] == "paths-info":
            form = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            asked = parse_qs(form).get("paths", [])
            return self.send_json([entry for entry in _entries(files) if entry["path"] in asked])
        siblings = [{"rfilename": name} for name in files]
        return self.send_json({"id": route["name"], "sha": commit, "siblings": siblings})

    def send_file(self, content, commit):
        headers = {"X-Repo-Commit": commit}
        if content is None and self.server.hub.is_mirror:
            return self.send(404)
        if content is None:
            return self.send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{_hash(content)}"'
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if part:
            return self.send(206, content[int(part[1]) : int(part[2]) + 1], headers)
        return self.send(200, content, headers)

    def send_tree(self, files, folder):
        is_recursive = "recursive=true" in self.path.lower()
        prefix = f"{folder}/" if folder else ""
        entries = [entry for entry in _entries(files) if entry["path"].startswith(prefix)]
        if folder and not entries:
            return self.refuse("EntryNotFound", "Entry not found")
        if not is_recursive:
            entries = [entry for entry in entries if "/" not in entry["path"][len(prefix) :]]
        return self.send_json(entries)

    def refuse(self, code, message):
        self.send(404, headers={"X-Error-Code": code, "X-Error-Message": message})

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _entries(files):
    folders = {str(folder) for name in files for folder in Path(name).parents[:-1]}
    entries = [{"type": "directory", "path": folder, "oid": "0" * 40} for folder in sorted(folders)]
    for name, content in files.items():
        entries.append({"type": "file", "path": name, "size": len(content), "oid": _hash(content)})
    return entries
