import hashlib
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import onnx
import pytest
from cli.samples import DIGITS

import tensorkiln as kiln
from tensorkiln.api import hub
from tensorkiln.cli import main
from tensorkiln.cli.model_lookup import find_model
from tensorkiln.cli.peers import onnxruntime_session
from tensorkiln.formats import images

COMMIT = "c0ffee00" * 5
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MODEL = "hf://owner/repo/onnx/model.onnx"


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as `owner/repo`, the way the hub does."""

    def do_GET(self):
        owner, repo, _, revision, path = self.path[1:].split("/", 4)
        self.server.requests.append((revision, path))
        file = self.server.folder / path
        if repo == "gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        elif repo == "forbidden":
            self.answer(403, {})
        elif (owner, repo) != ("owner", "repo"):
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("main", "v1", COMMIT):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not file.is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            content = file.read_bytes()
            tag = hashlib.sha256(content).hexdigest()
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    path = tmp_path / "onnx" / "model.onnx"
    path.parent.mkdir()
    model = onnx.load(DIGITS / "digits.onnx")
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tmp_path, []
        download = partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "revision"),
    [("", None), ("@v1", "v1"), ("@refs/pr/7", "refs/pr/7"), ("@fix%2Fone", "fix/one")],
)
@pytest.mark.parametrize("kind", ["", "models/"])
def test_a_name_may_have_a_revision(kind, name, revision):
    assert hub.HubFile.parse(f"hf://{kind}a/b{name}/c/d@2.onnx") == hub.HubFile(
        "a/b", revision, "c/d@2.onnx"
    )


@pytest.mark.parametrize("name", ["", "a", "a/b", "a/b/", "a/b@/c", "a//c", "a/b/../c", "a/b/c/"])
def test_a_bad_name_is_explained(name):
    with pytest.raises(kiln.ModelError, match="Expected hf://OWNER/REPO"):
        kiln.parse_onnx(f"hf://{name}")


def test_external_data_comes_from_the_models_own_commit(local_hub, capsys):
    executable = kiln.compile("hf://owner/repo@v1/onnx/model.onnx")
    (probabilities,) = executable.run({"images": np.load(DIGITS / "images.npy")})
    assert probabilities.argmax(axis=1).tolist() == np.load(DIGITS / "labels.npy").tolist()
    assert set(local_hub.requests) == {("v1", "onnx/model.onnx"), (COMMIT, "onnx/model.onnx_data")}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/other/m.onnx", "no repository owner/other"),
        ("owner/gated/m.onnx", "is gated"),
        ("owner/forbidden/m.onnx", "answered 403"),
        ("owner/repo@v2/m.onnx", "no revision 'v2'"),
        ("owner/repo/m.onnx", "no file 'm.onnx'"),
        ("owner/re po/m.onnx", "can't be fetched"),
    ],
)
def test_what_is_missing_is_named(local_hub, name, words):
    with pytest.raises(kiln.ModelError, match=words):
        kiln.parse_onnx(f"hf://{name}")


def test_the_command_picks_a_repositorys_one_model(local_hub, monkeypatch):
    files = ["README.md", "onnx/model.onnx", "onnx/model.onnx_data"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    assert find_model("hf://owner/repo").name == "model.onnx"
    files.append("small/model.onnx")
    assert find_model("hf://owner/repo@v1/onnx/").name == "model.onnx"
    with pytest.raises(kiln.ModelError, match=f"{MODEL}\n  hf://owner/repo/small/model.onnx"):
        find_model("hf://owner/repo")


def test_no_pickle_is_fetched():
    with pytest.raises(kiln.ModelError, match="pickles"):
        kiln.compile("hf://owner/repo/model.pt2")


def test_offline_only_what_was_fetched_before_works(local_hub, monkeypatch):
    kiln.parse_onnx(MODEL)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    kiln.parse_onnx(MODEL)
    with pytest.raises(kiln.ModelError, match="can't be reached"):
        kiln.parse_onnx("hf://owner/repo/other.onnx")


def test_a_download_reports_its_progress(local_hub, monkeypatch):
    reports = []

    @contextmanager
    def recording(_):
        yield lambda *report: reports.append(report)

    monkeypatch.setattr(hub, "progress_bar", recording)
    kiln.parse_onnx(MODEL)
    assert ("Downloading model.onnx_data", 1.0) in reports


def test_a_missing_client_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(kiln.ModelError, match="pip install huggingface_hub"):
        kiln.parse_onnx(MODEL)


def test_minilm_from_the_hub_matches_onnxruntime():
    try:
        executable = kiln.compile(MINILM)
    except kiln.ModelError as error:
        if "the hub can't be reached" not in str(error):
            raise
        pytest.skip("the Hugging Face hub can't be reached")
    session = onnxruntime_session(hub.local_path(MINILM), threads=1)
    rng = np.random.default_rng(0)
    for lengths in ([1], [16], [37, 20, 3]):
        mask = (np.arange(max(lengths)) < np.c_[lengths]).astype(np.int64)
        ids = mask * rng.integers(1000, 20000, mask.shape)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
        (ours,), (theirs,) = executable.run(feeds), session.run(None, feeds)
        assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()


def test_a_downloaded_executable_is_always_recompiled(local_hub, monkeypatch):
    original, name = kiln.compile(DIGITS / "digits.onnx"), "hf://owner/repo/digits.kiln"
    kiln.save(original, local_hub.folder / "digits.kiln")
    monkeypatch.setattr(images, "decode_image", lambda _: pytest.fail("its code was read"))
    assert kiln.load(name).outputs == original.outputs
    with pytest.raises(SystemExit, match="0"):
        main(["run", name])
