"""As much of the Hugging Face Hub's HTTP API as its client needs to download and to upload, on loopback."""

import base64
import hashlib
import json
import os
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

# These are the Hub's own words.
FULL_QUOTA = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"
TOO_MANY_FILES = "Your push was rejected because it contains too many files per directory."


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)  # the files of each, by hash
    tags: dict = field(default_factory=dict)  # the commit of each, by name

    def commit(self, files):
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = {**self.files, **files}
        return sha

    @property
    def files(self):
        return next(reversed(self.commits.values()), {})


def files_of(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def is_large(name):
    return name.endswith((".h5", ".hdf5", ".parquet", ".thin"))


def tree_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash(content)}
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | {"lfs": lfs} if is_large(name) else entry


def crowded_folders(names, hub):
    entries = {tuple(parts[:end]) for parts in (name.split("/") for name in names) for end in range(1, len(parts) + 1)}
    counts = Counter("/".join(entry[:-1]) for entry in entries)
    return [folder for folder, count in counts.items() if count > hub.most_entries_in_a_folder]


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # The client opens several connections at once.

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.blobs = {}, {}
        self.downloads, self.uploads = [], []
        self.uploads_until_failure = None
        self.most_entries_in_a_folder = 10_000
        self.quota_bytes = None
        self.busy = []  # Each entry is a part of a path and a status. It answers one request whose path has that part.
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        self.environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(cache), "HF_TOKEN": "hf_test"}
        self.environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add(self, name, files, **options):
        self.repositories[name] = Repository(**options)
        return self.repositories[name].commit(files)

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def refuse(self, status, code):
        self.reply({"error": code}, status, X_Error_Code=code)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for part, status in list(hub.busy):
            if part in path:
                hub.busy.remove((part, status))
                return self.reply({"error": "We had to rate limit you"}, status, Retry_After=0)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            if name not in hub.repositories:
                hub.add(name, {}, private=bool(request.get("private") or request.get("visibility") == "private"))
            return self.reply({"url": f"{hub.url}/datasets/{name}"})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path.startswith("/blobs/"):
            if hub.uploads_until_failure == len(hub.uploads):
                return self.refuse(400, "Interrupted")
            hub.uploads.append(path)
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        match = re.fullmatch(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)(?:/([^/]+))?/?(.*))?", path
        )
        if not match or match[1] not in hub.repositories:
            return self.refuse(404, "RepoNotFound")
        name, action, revision, rest = match.groups()
        repository = hub.repositories[name]
        if action == "info":
            wanted = sum(each["size"] for each in json.loads(body)["objects"] if each["oid"] not in hub.blobs)
            if hub.quota_bytes is not None and wanted + sum(map(len, hub.blobs.values())) > hub.quota_bytes:
                return self.reply({"error": FULL_QUOTA}, 403, X_Error_Message=FULL_QUOTA)
            return self.reply({"objects": [self.upload_action(each) for each in json.loads(body)["objects"]]})
        sha = list(repository.commits)[-1] if revision in (None, "main") else repository.tags.get(revision, revision)
        if sha not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        return getattr(self, f"on_{action or 'revision'}")(name, repository, sha, rest, body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = route

    def upload_action(self, blob):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}}
        return blob if blob["oid"] in self.server.blobs else blob | upload

    def on_revision(self, name, repository, sha, *_):
        siblings = [{"rfilename": path} for path in repository.commits[sha]]
        self.reply({"id": name, "sha": sha, "private": repository.private, "siblings": siblings})

    def on_refs(self, _name, repository, sha, *_):
        tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": to} for tag, to in repository.tags.items()]
        main = {"name": "main", "ref": "refs/heads/main", "targetCommit": sha}
        self.reply({"branches": [main], "tags": tags, "converts": []})

    def on_tag(self, _name, repository, sha, _rest, body):
        if self.command == "DELETE":
            del repository.tags[unquote(self.path.rpartition("/")[2])]
        elif json.loads(body)["tag"] in repository.tags:
            return self.refuse(409, "Conflict")
        else:
            repository.tags[json.loads(body)["tag"]] = sha
        return self.reply({})

    def on_tree(self, _name, repository, sha, *_):
        self.reply([tree_entry(path, content) for path, content in repository.commits[sha].items()])

    def on_resolve(self, _name, repository, sha, path, _body):
        if repository.gated:
            return self.refuse(403, "GatedRepo")
        if (content := repository.commits[sha].get(path)) is None:
            return self.refuse(404, "EntryNotFound")
        if self.command == "GET":
            self.server.downloads.append(path)
        return self.reply(content, ETag=f'"{git_hash(content)}"', X_Repo_Commit=sha)

    def on_preupload(self, _name, _repository, _sha, _rest, body):
        paths = [each["path"] for each in json.loads(body)["files"]]
        self.reply(
            {
                "files": [
                    {"path": p, "uploadMode": "lfs" if is_large(p) else "regular", "shouldIgnore": False} for p in paths
                ]
            }
        )

    def on_commit(self, name, repository, _sha, _rest, body):
        values = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] in ("file", "lfsFile")]
        crowded = crowded_folders([*repository.files, *(each["path"] for each in values)], self.server)
        if crowded:
            return self.reply({"error": f"{TOO_MANY_FILES} Offending directories: /{crowded[0]}/"}, 400)
        sha = repository.commit(
            {
                each["path"]: self.server.blobs[each["oid"]] if "oid" in each else base64.b64decode(each["content"])
                for each in values
            }
        )
        self.reply({"commitUrl": f"{self.server.url}/datasets/{name}/commit/{sha}", "commitOid": sha})
