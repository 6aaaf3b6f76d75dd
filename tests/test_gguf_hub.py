"""`owner/repo:QUANT`, with the real huggingface_hub against a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

import strata_core as strata
from strata_core.util.errors import StrataError
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.hub import resolve_model
from support.tiny_models import write_experts, write_model

NAMES = ["m-BF16", "m-F16", "m-IQ4_K_M", "m-UD-Q4_K_M", "m-q4_k_m", "m-UD-Q2_K_XL", "m.Q8_0", "mmproj-Q5_0"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        prefix = f"/owner/repo/resolve/{hub.commit}/"
        if path == "/api/models/owner/repo":
            listing = {"id": "owner/repo", "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.reply(200, json.dumps(listing).encode(), {})
        elif not path.startswith(prefix):
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif (data := hub.files[path.removeprefix(prefix)]) is None:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            hub.sent += [path.removeprefix(prefix)] * (self.command == "GET")
            self.reply(200, data, {"X-Repo-Commit": hub.commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def reply(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commit, hub.asked, hub.sent = "a" * 40, [], []
        hub.files = {f"{name}.gguf": name.encode() for name in NAMES}
        address = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older releases keep copies there
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


def refusal(name):
    with pytest.raises(StrataError) as caught:
        ModelFile(resolve_model(name))
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("", "m-q4_k_m"),
        (":Q4_K_M", "m-q4_k_m"),
        (":ud-q4_k_m", "m-UD-Q4_K_M"),
        (":Q2_K_XL", "m-UD-Q2_K_XL"),
        (":F16", "m-F16"),
        (":q8_0", "m.Q8_0"),
        (":m-BF16.gguf", "m-BF16"),
    ],
)
def test_only_the_file_of_the_quant_is_fetched(hub, quant, expected):
    assert resolve_model(f"owner/repo{quant}").read_text() == expected
    assert hub.sent == [f"{expected}.gguf"]


def test_with_no_quant_and_no_q4_k_m_it_is_q8_0_and_then_the_first(hub):
    del hub.files["m-q4_k_m.gguf"], hub.files["m-UD-Q4_K_M.gguf"]
    assert resolve_model("owner/repo").name == "m.Q8_0.gguf"
    hub.files = {"imatrix.gguf": b"0", "x-Q6_K.gguf": b"1", "x-Q2_K.gguf": b"2"}
    assert resolve_model("owner/repo").name == "x-Q2_K.gguf"


@pytest.mark.parametrize(
    ("quants", "expected"),
    [("BF16 MXFP4", "MXFP4"), ("BF16 Q8_0 UD-Q4_K_XL", "UD-Q4_K_XL"), ("BF16 F16 Q5_K_M", "Q5_K_M"), ("F16", "F16")],
)
def test_with_no_quant_4_bits_come_first_and_floats_last(hub, quants, expected):
    hub.files = {f"m-{quant}.gguf": b"0" for quant in quants.split()}
    assert resolve_model("owner/repo").name == f"m-{expected}.gguf"


def test_a_models_table_is_fetched_with_it_and_its_mtp_head_on_request(hub):
    table, head = "ple-m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"
    hub.files = {n: n.encode() for n in ("no-ple-m-Q4_K_M.gguf", "m-Q8_0.gguf", "ple-m-BF16.gguf", table, head)}
    resolve_model("owner/repo:Q8_0")
    resolve_model("owner/repo")
    assert hub.sent == ["m-Q8_0.gguf", "no-ple-m-Q4_K_M.gguf", table]
    resolve_model("owner/repo", with_mtp=True)
    assert hub.sent[3:] == [head]


def test_shards_are_fetched_once_and_open_with_no_hub(hub, tmp_path):
    original = write_experts(tmp_path / "big-Q6_K.gguf", shards=3, experts=4)
    shards = {f"Q6_K/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    hub.files |= shards
    resolve_model("owner/repo:Q6_K")
    hub.commit = "b" * 40
    path = resolve_model("owner/repo:Q6_K")
    assert hub.sent == list(shards) and ModelFile(path).tensors.keys() == ModelFile(original).tensors.keys()
    hub.commit = "c" * 40
    other = resolve_model("owner/repo:Q8_0")

    hub.shutdown()
    hub.server_close()
    assert (resolve_model("owner/repo:q6_k"), resolve_model("owner/repo")) == (path, other)
    assert "is not a local path, and asking Hugging Face for it failed" in refusal("owner/repo:F16")


def test_offline_mode_asks_nothing_and_takes_no_half_of_a_model(hub, monkeypatch):
    hub.files |= {"m-Q3_K-00001-of-00002.gguf": b"1", "m-Q3_K-00002-of-00002.gguf": None}
    path = resolve_model("owner/repo:F16")
    assert "is gated" in refusal("owner/repo:Q3_K")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert resolve_model("owner/repo:F16") == path
    assert "not in the download cache" in refusal("owner/repo:Q3_K") and not hub.asked


def test_what_the_hub_lacks_is_named(hub):
    for quant in ("Q4_K", "Q5_0"):
        assert f"no {quant} model; it has 'BF16, F16, IQ4_K_M, Q2_K_XL," in refusal(f"owner/repo:{quant}")
    assert "not a local path, and Hugging Face has no such public model" in refusal("owner/other")
    hub.files = {"config.json": b"{}", "m-00001-of-00002.gguf": b"1"}
    assert "no whole GGUF model; make one with `strata convert`" in refusal("owner/repo")
    assert not hub.sent


def test_a_path_wins_and_a_mistyped_one_asks_no_hub(hub):
    Path("owner/repo").mkdir(parents=True)
    Path("owner/repo:Q8_0").touch()
    for name in ("owner/repo", "owner/repo:Q8_0"):
        assert resolve_model(name) == Path(name)
    for name in ("owner/rpeo", "modles/m.gguf", "./modles/m", "modles/m/", "a/b/c", "~/no-such-model", "m"):
        assert "does not exist" in refusal(name)
    assert "empty" in refusal("") and not hub.asked


def test_a_web_address_is_told_how_to_name_the_model(hub):
    for name in ("https://huggingface.co/owner/repo/resolve/main/m.gguf", "hf.co/owner/repo:Q8_0"):
        assert f"{name!r} is a web address" in refusal(name)
    assert not hub.asked


def test_the_library_takes_a_name_on_the_hub_unless_it_is_a_path_object(hub, tmp_path):
    hub.files = {"m-Q8_0.gguf": write_model(tmp_path / "local.gguf").read_bytes()}
    with pytest.raises(StrataError, match="does not exist"):
        strata.load(Path("owner/repo:Q8_0"), "cpu")
    assert not hub.asked
    with strata.load("owner/repo:Q8_0", "cpu") as fetched, strata.load("local.gguf", "cpu") as local:
        assert (fetched.logits([1, 2]) == local.logits([1, 2])).all()
    with strata.open_experts("owner/repo", "cpu") as experts:
        assert experts.num_experts == 16
