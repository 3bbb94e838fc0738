"""Loading through the real huggingface_hub, from a small fake hub on the loopback interface."""

import hashlib
import http.server
import json
import shutil
import threading
import time

import pytest
from huggingface_hub import constants, file_download

import blockspread as bs
from support import models, tuning

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40
ADAPTER, TUNED = "someone/adapter", "c" * 40
CONFIG = models.config(num_layers=1, num_decoder_layers=1)


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = TUNED if name == ADAPTER else hub.branches.get(revision, revision)
        hub.asked += [file] * bool(file)
        hub.on_request(self.command, file)
        if status := hub.failures.get((self.command, file)):
            self._answer(status, {})
        elif name not in (NAME, ADAPTER):
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._answer(401, {"X-Error-Code": "GatedRepo"})
        elif commit not in hub.commits:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif file not in hub.commits[commit]:
            self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            data = hub.commits[commit][file]
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
            is_cut = self.command == "GET" and file in hub.cut_short
            self._answer(200, headers, data[:100] if is_cut else data)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """For each commit: its files, in shards, and its weights."""
    files, weights = {}, {}
    for seed, commit in enumerate([OLD, NEW]):
        folder = tmp_path_factory.mktemp("version")
        with bs.init(CONFIG, seed=seed).spread_on_devices(["cpu"]) as model:
            model.save_pretrained(folder, max_shard_size="20KB")
            weights[commit] = model.state_dict()
        (folder / "generation_config.json").write_text(json.dumps({"num_beams": seed + 2}))
        (folder / "vocab.json").write_text(commit)
        files[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files, weights


@pytest.fixture
def hub(versions, tmp_path, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.commits = {commit: dict(files) for commit, files in versions[0].items()}
    server.branches, server.token, server.asked = {"main": OLD}, None, []
    server.failures, server.cut_short, server.on_request = {}, set(), lambda command, file: None
    server.shard = max(name for name in server.commits[OLD] if name.startswith("model-"))
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    assert file_download.hf_hub_url(NAME, "a").startswith(address)
    monkeypatch.setenv("HF_TOKEN", "nobody's")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def assert_is(model, versions, commit):
    with model.spread_on_devices(["cpu"]):
        assert models.same_bits(model.state_dict(), versions[1][commit])
    assert model.generation_config == json.loads(versions[0][commit]["generation_config.json"])


def test_every_file_is_of_one_commit_though_the_branch_moves(hub, versions, tmp_path):
    hub.on_request = lambda command, file: file == hub.shard and hub.branches.update(main=NEW)
    model = bs.load(NAME)
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "vocab.json").read_text() == OLD
    assert_is(model, versions, OLD)
    assert_is(bs.load(NAME), versions, NEW)
    assert_is(bs.load(NAME, revision=OLD), versions, OLD)
    assert (
        tmp_path / "cache" / "models--someone--tiny" / "snapshots" / OLD / hub.shard
    ).is_symlink()


def test_a_lora_checkpoint_finds_its_base_by_commit(hub, tmp_path):
    model = bs.load(NAME).add_lora().spread_on_devices(["cpu"])
    hub.asked.clear()
    bs.save_checkpoint(tmp_path / "run", model)
    assert not hub.asked
    base = json.loads((tmp_path / "run/checkpoint.json").read_text())["base"]
    assert (base["name"], base["revision"]) == (NAME, OLD)
    shutil.rmtree(tmp_path / "cache")
    hub.branches["main"] = NEW
    other, files = bs.load(NAME).spread_on_devices(["cpu"]), hub.commits.pop(OLD)
    with pytest.raises(bs.CheckpointError, match=f"its base model, {NAME} at revision {OLD}"):
        bs.load_checkpoint(tmp_path / "run", other)
    hub.commits[OLD] = files
    with pytest.warns(bs.Warning, match=f"trained over {NAME} at revision {OLD}"):
        bs.load_checkpoint(tmp_path / "run", other)
    assert models.same_bits(other.state_dict(), model.state_dict())


def test_what_was_loaded_once_needs_one_request_or_none(hub, versions, monkeypatch):
    bs.load(NAME)
    hub.asked.clear()
    assert_is(bs.load(NAME), versions, OLD)
    assert hub.asked == ["config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is(bs.load(NAME), versions, OLD)
    with pytest.raises(bs.HubUnreachableError, match="config.json is not in the local cache"):
        bs.load(NAME, revision=NEW)
    assert hub.asked == ["config.json"]


@pytest.mark.parametrize("status", [403, 503])
def test_generation_settings_that_cannot_be_had_are_not_dropped_in_silence(
    hub, tmp_path, monkeypatch, status
):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the library's retries
    hub.failures["HEAD", "generation_config.json"] = status
    model = bs.load(NAME)
    with pytest.warns(bs.Warning, match=f"(?s)generation_config.json is not.*{status}.*left out"):
        assert "num_beams" not in model.generation_config
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "vocab.json").read_text() == OLD


def test_a_mirror_that_gives_no_error_codes(hub, tmp_path):
    for file in ("model.safetensors", "tokenizer.json", "generation_config.json"):
        hub.failures["HEAD", file] = 404
    model = bs.load(NAME)
    assert "num_beams" not in model.generation_config
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "vocab.json").read_text() == OLD


def test_a_model_without_generation_settings_is_known_to_have_none(hub, monkeypatch):
    del hub.commits[OLD]["generation_config.json"]
    bs.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert bs.load(NAME).generation_config["decoder_start_token_id"] == 0


def test_a_tokenizer_is_read_at_its_revision_and_then_needs_no_hub(hub, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes(hub.commits[OLD]["config.json"])
    for commit, words in [(OLD, ["old", "new"]), (NEW, ["new", "old"])]:
        tuning.write_tokenizer(tmp_path, ["<pad>", "</s>", "<unk>", *words])
        hub.commits[commit] |= {path.name: path.read_bytes() for path in tmp_path.glob("token*")}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert bs.load_tokenizer(NAME).encode("old") == [3, 1]
        assert bs.load_tokenizer(NAME, revision=NEW).encode("old") == [4, 1]
    with pytest.raises(bs.HubUnreachableError, match="not in the local cache"):
        bs.load_tokenizer("someone/else")


def test_an_outage_leaves_no_tokenizer_file_out_in_silence(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the library's retries
    (tmp_path / "config.json").write_bytes(hub.commits[OLD]["config.json"])
    tuning.write_tokenizer(tmp_path)
    hub.commits[OLD] |= {path.name: path.read_bytes() for path in tmp_path.glob("token*")}
    hub.failures["HEAD", "special_tokens_map.json"] = 503
    with pytest.warns(bs.Warning, match="(?s)special_tokens_map.json is not.*503.*in the cache"):
        bs.load_tokenizer(NAME)
    assert hub.asked[-1] == "special_tokens_map.json"


def test_a_gated_model_takes_the_users_token(hub, versions, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(bs.CheckpointError, match="someone/tiny is gated: .* HF_TOKEN"):
        bs.load(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert_is(bs.load(NAME), versions, OLD)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("someone/else", None, "neither a folder nor a model .* private model needs HF_TOKEN"),
        ("runs/a/b", None, "neither a folder nor a model"),
        (NAME, "v9", "someone/tiny has no revision 'v9'"),
    ],
)
def test_what_the_hub_lacks(hub, name, revision, message):
    with pytest.raises(bs.CheckpointError, match=message) as caught:
        bs.load(name, revision=revision)
    assert not isinstance(caught.value, bs.HubUnreachableError)


@pytest.mark.parametrize("fault", ["error", "cut short"])
def test_a_download_that_breaks_leaves_nothing_half_done(hub, versions, fault):
    if fault == "error":
        hub.failures["GET", hub.shard] = 500
    else:
        hub.cut_short.add(hub.shard)
    with pytest.raises(bs.CheckpointError, match=f"could not download {hub.shard} of {NAME}"):
        bs.load(NAME)
    hub.failures, hub.cut_short = {}, set()
    assert_is(bs.load(NAME), versions, OLD)


def test_an_adapter_on_the_hub_loads_over_the_commit_that_it_was_trained_on(hub, tmp_path):
    model = bs.load(NAME).add_lora().spread_on_devices(["cpu"])
    model.save_adapter(tmp_path / "adapter")
    hub.commits[TUNED] = {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    hub.branches["main"] = NEW
    found = bs.spread_on_devices(ADAPTER, ["cpu"])
    assert models.same_bits(found.state_dict(), model.state_dict())
