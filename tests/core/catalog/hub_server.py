"""A stand-in for the Hugging Face Hub, with the requests that huggingface_hub's source makes."""

import base64
import hashlib
import json
from dataclasses import dataclass, field

from flask import Flask, Response, abort, jsonify, request

TOKEN = "hf_dummy_token"


@dataclass
class Repository:
    is_private: bool
    commits: list[dict[str, bytes]] = field(default_factory=lambda: [{".gitattributes": b"*"}])

    @property
    def head(self):
        return f"{len(self.commits):040x}"

    def get_files(self, revision="main"):
        return self.commits[-1 if revision == "main" else int(revision, 16) - 1]


def abort_request(status, code):
    abort(Response(json.dumps({"error": code}), status, {"X-Error-Code": code}))


def describe_path(files, path):
    kind = "file" if path in files else "directory"
    return {"type": kind, "path": path, "size": len(files.get(path, b"")), "oid": "0" * 40}


def create_hub_app(repositories):
    app, large_files = Flask(__name__), {}
    api = "/api/models/<owner>/<name>"

    def is_authorized():
        return request.headers.get("Authorization") == f"Bearer {TOKEN}"

    def get_repository(owner, name, *, write=False):
        repository = repositories.get(f"{owner}/{name}")
        if repository is None or ((write or repository.is_private) and not is_authorized()):
            abort_request(404 if is_authorized() else 401, "RepoNotFound")
        return repository

    @app.post("/api/repos/create")
    def create_repository():
        if not is_authorized():
            abort_request(401, "Unauthorized")
        content = request.json
        identifier = f"{content['organization']}/{content['name']}"
        status = 409 if identifier in repositories else 200
        is_private = content.get("private") or content.get("visibility") == "private"
        repositories.setdefault(identifier, Repository(is_private))
        return {"url": request.host_url + identifier}, status

    @app.post("/api/validate-yaml")
    def validate_card():
        return {}

    @app.get(api)
    @app.get(f"{api}/revision/<revision>")
    def get_info(owner, name, revision=None):
        repository = get_repository(owner, name)
        return {"id": f"{owner}/{name}", "sha": repository.head, "private": repository.is_private}

    @app.get(f"{api}/tree/<revision>")
    @app.get(f"{api}/tree/<revision>/<path:directory>")
    def list_tree(owner, name, revision, directory=""):
        files, prefix = get_repository(owner, name).get_files(revision), f"{directory}/".lstrip("/")
        names = {p.removeprefix(prefix).partition("/")[0] for p in files if p.startswith(prefix)}
        if not names:
            abort_request(404, "EntryNotFound")
        return jsonify([describe_path(files, prefix + child) for child in sorted(names)])

    @app.post(f"{api}/paths-info/<revision>")
    def get_paths_info(owner, name, revision):
        files = get_repository(owner, name).get_files(revision)
        paths = request.form.getlist("paths") or request.json["paths"]
        return jsonify([describe_path(files, path) for path in paths if path in files])

    @app.get("/<owner>/<name>/resolve/<revision>/<path:path>")
    def download_file(owner, name, revision, path):
        if (content := get_repository(owner, name).get_files(revision).get(path)) is None:
            abort_request(404, "EntryNotFound")
        return Response(content).make_conditional(request, True, len(content))

    @app.post(f"{api}/preupload/<revision>")
    def select_upload_modes(owner, name, revision):
        get_repository(owner, name, write=True)
        paths = [file["path"] for file in request.json["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]
        }

    @app.post("/<owner>/<name>.git/info/lfs/objects/batch")
    def list_upload_actions(owner, name):
        objects = request.get_json(force=True)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{request.host_url}lfs/{item['oid']}"}}
        return {"objects": objects}

    @app.put("/lfs/<oid>")
    def upload_large_file(oid):
        assert hashlib.sha256(request.get_data()).hexdigest() == oid
        large_files[oid] = request.get_data()
        return {}

    @app.post(f"{api}/commit/<revision>")
    def create_commit(owner, name, revision):
        repository = get_repository(owner, name, write=True)
        header, *operations = map(json.loads, request.get_data().splitlines())
        if header["value"].get("parentCommit", repository.head) != repository.head:
            abort_request(412, "A commit has happened since.")
        files = dict(repository.get_files())
        for kind, value in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        repository.commits.append(files)
        url = f"{request.host_url}{owner}/{name}/commit/{repository.head}"
        return {"commitUrl": url, "commitOid": repository.head}

    return app
