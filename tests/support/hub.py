"""A fake Hugging Face hub on loopback, which serves a model and any kernels, and counts requests."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, COMMIT = "lab/tiny", "c" * 40

KERNEL_BUILD = "build/torch-universal"


def kernel_files(name, source):
    """A repository of the `kernels` library whose one build, in pure Python, suits every device."""
    metadata = {"name": name, "id": f"_{name.replace('-', '_')}", "version": 1, "license": "Apache-2.0"}
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    return {f"{KERNEL_BUILD}/metadata.json": json.dumps(metadata), f"{KERNEL_BUILD}/__init__.py": source}


class Hub:
    """`with Hub(folder, home) as hub:`; `hub.env` points a process at it, with its cache under `home`."""

    def __init__(self, folder, home):
        self.folder, self.requests = folder, []
        self.kernels = {}  # the source of each kernel repository, by name
        self.refusal = None  # a status and the hub's error code
        self.is_gated = False  # its files are then listed, and not served
        self.silent, self._closing = False, threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}", "HF_HOME": str(home)}
        self.env |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def downloads(self):
        return sorted(
            path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path
        )

    def kernel_requests(self):
        """The first thing that `kernels` asks about a repository is whether its publisher is trusted."""
        return [path for _, path in self.requests if "/kernels/" in path or "/organizations/" in path]

    def answer(self, method, path):
        self.requests.append((method, path))
        if self.silent:
            self._closing.wait(120)
        if self.refusal:
            return self.refusal[0], {"X-Error-Code": self.refusal[1]}, b"{}"
        if path.startswith("/api/organizations/"):
            return 200, {}, json.dumps({"name": path.split("/")[3], "trustedKernelPublisher": True}).encode()
        for repository, source in self.kernels.items():
            if f"/kernels/{repository}/" in f"{path}/":
                return _kernel_answer(repository, source, unquote(path.partition(repository)[2]))
        files = {str(file.relative_to(self.folder)): file for file in self.folder.rglob("*") if file.is_file()}
        if path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name, "size": file.stat().st_size} for name, file in files.items()]
            return 200, {}, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        if self.is_gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b"{}"
        if path.startswith(f"/{NAME}/resolve/") and (file := files.get(path.split("/", 5)[5])):
            return _file_answer(file.read_bytes())
        return 404, {"X-Error-Code": "EntryNotFound" if NAME in path else "RepoNotFound"}, b"{}"


def _file_answer(data):
    return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}, data


def _kernel_answer(repository, source, request):
    """`request` is the path after the repository's name. Every version is the same commit."""
    files = kernel_files(repository.partition("/")[2], source)
    if request.startswith("/resolve/"):
        name = request.split("/", 3)[3]
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
        return _file_answer(files[name].encode())

    if request == "/refs":
        branches = [{"name": f"v{n}", "ref": f"refs/heads/v{n}", "targetCommit": COMMIT} for n in range(1, 10)]
        answer = {"branches": branches, "converts": [], "tags": []}
    elif request.startswith("/tree/"):
        answer = [{"type": "file", "path": name, "size": len(text), "oid": COMMIT} for name, text in files.items()]
        answer.append({"type": "directory", "path": KERNEL_BUILD, "oid": COMMIT})
    else:
        answer = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    return 200, {}, json.dumps(answer).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.hub.answer(self.command, urlsplit(self.path).path)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET
    do_POST = do_GET

    def log_message(self, *_):
        pass
