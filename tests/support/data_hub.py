"""A fake hub on loopback with one data set, to which a test can commit."""

import hashlib
import json
from urllib.parse import unquote

from tests.support.hub import Hub

NAME = "lab/rows"


class DataHub(Hub):
    """Its data set has one file, train.jsonl."""

    def __init__(self, home):
        super().__init__(None, home)
        self.commits = {}  # each one's file, oldest first

    def commit(self, *texts):
        content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        name = hashlib.sha1(content).hexdigest()
        self.commits[name] = content
        return name

    def answer(self, method, path):
        self.requests.append((method, path))
        _, found, request = unquote(path).partition(f"/datasets/{NAME}")
        if not found:
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        kind, _, rest = request.removeprefix("/").partition("/")
        revision, _, file = rest.partition("/")
        commit = list(self.commits)[-1] if revision in ("", "main") else revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        content = self.commits[commit]

        if kind in ("", "revision"):
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if kind in ("tree", "paths-info") and not file:
            listing = [{"type": "file", "path": "train.jsonl", "size": len(content), "oid": commit}]
            return 200, {}, json.dumps(listing).encode()
        if kind == "resolve" and file == "train.jsonl":
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{commit}"'}, content
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
