"""Models on the Hub, through the real client and a server of our own."""

import json

import pytest
from support import golden
from support.fake_hub import hub as hub
from support.gguf_blocks import small_model

import iron.llm
from iron import load_weights
from iron.checkpoints.gguf_names import models, tagged
from iron.errors import CheckpointError, IronTypeError, IronValueError, UnsupportedModelError

pytestmark = pytest.mark.filterwarnings("ignore:.*scales are NaN")
NAMES = [
    "M-BF16.gguf",
    "M-F16.gguf",
    "M-IQ4_NL.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-Q4_0.gguf",
    "M-Q4_0_4_4.gguf",
    "M-UD-Q4_0.gguf",
    "Q6_K/M-00001-of-00002.gguf",
    "Q6_K/M-00002-of-00002.gguf",
    "m.q4_k_m.gguf",
    "mmproj-F16.gguf",
    "mtp-M-Q4_K_M.gguf",
    "M-dflash-F16.gguf",
    "drafts/eagle3-M-Q2_K.gguf",
    "M-MTP-Q5_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        (None, "m.q4_k_m.gguf"),
        ("f16", "M-F16.gguf"),
        ("Q5_0", "M-MTP-Q5_0.gguf"),
        ("Q2_K", "M-Q2_K.gguf"),
        ("Q6_K", "Q6_K/M-00001-of-00002.gguf"),
        ("UD-Q4_0", "M-UD-Q4_0.gguf"),
        ("M-Q4_0.gguf", "M-Q4_0.gguf"),
    ],
)
def test_a_tag_picks_one_model(tag, name):
    assert tagged(models(NAMES), tag) == name


def test_a_tag_that_picks_none_or_several():
    for tag in ("Q4_NL", "Q.*"):
        with pytest.raises(IronValueError, match=r"no GGUF model has the tag.*there are M-BF16\.gguf, M-F16"):
            tagged(models(NAMES), tag)
    with pytest.raises(IronValueError, match=r"any of M-Q4_0\.gguf, M-UD-Q4_0\.gguf could"):
        tagged(models(NAMES), "Q4_0")
    with pytest.raises(IronValueError, match=r"any of M-BF16\.gguf, M-F16\.gguf could"):
        tagged(NAMES[:2], None)
    assert tagged(NAMES[:1], None) == NAMES[0]


@pytest.fixture
def ggufs(hub, tmp_path):
    repo = tmp_path / "repo"
    (repo / "big").mkdir(parents=True)
    for name in ("M-Q4_K_M.gguf", "M-Q4_0.gguf", "mmproj-Q8_0.gguf"):
        small_model(repo / name)
    small_model(repo / "big" / "M-Q8_0.gguf", split_max_tensors=2)
    hub.add(repo)
    return hub


@pytest.fixture
def folder(hub):
    hub.add(golden.checkpoint("ct-w8a16"))
    return hub


def test_only_the_tagged_file_is_downloaded_and_it_then_opens_offline(ggufs):
    split = load_weights("owner/M:q8_0")
    assert split["blk.0.ffn_down"].shape == (8, 64)
    with pytest.raises(CheckpointError, match=r"owner/M: no GGUF model has the tag Q5_0; there are M-Q4_0"):
        load_weights("owner/M:Q5_0")
    with pytest.raises(
        CheckpointError, match="owner/other is no local folder, and the Hub did not supply it"
    ):
        load_weights("owner/other:Q4_0")
    assert load_weights("owner/M").gguf.name == "M-Q4_K_M.gguf"
    assert ggufs.sent == ["big/M-Q8_0-00001-of-00002.gguf", "big/M-Q8_0-00002-of-00002.gguf", "M-Q4_K_M.gguf"]

    ggufs.go_offline()
    assert load_weights("owner/M:Q8_0").gguf == split.gguf
    assert load_weights("owner/M").gguf.name == "M-Q4_K_M.gguf"
    with pytest.raises(CheckpointError, match=r"as cached \(the Hub did not answer"):
        load_weights("owner/M:Q4_0")


def test_other_ways_to_write_an_id(ggufs):
    for source in (
        "hf.co/owner/M:Q4_K_M",
        "https://huggingface.co/owner/M/",
        "hf://owner/M",
        "owner/M:latest",
    ):
        assert load_weights(source).gguf.name == "M-Q4_K_M.gguf"


def test_what_is_no_id_is_not_looked_up(hub, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for mistyped in ("", "llama", "models/llama", "./a/b", tmp_path / "x"):
        with pytest.raises(CheckpointError, match="no such folder or file"):
            load_weights(mistyped)
    with pytest.raises(IronTypeError):
        load_weights(None)


def test_offline_an_older_commit_serves_unless_a_revision_is_named(ggufs):
    older = load_weights("owner/M:Q4_0").gguf
    ggufs.files["README.md"] = b"a new commit"
    newer = load_weights("owner/M:Q4_K_M").gguf
    ggufs.go_offline()
    assert older.parent != newer.parent and load_weights("owner/M:Q4_0").gguf == older
    assert load_weights("owner/M:Q4_0", revision=older.parent.name).gguf == older
    with pytest.raises(CheckpointError, match="no GGUF model has the tag"):
        load_weights("owner/M:Q4_0", revision="main")


def test_templates_are_downloaded_but_not_copies_of_the_weights(folder):
    wanted = ["additional_chat_templates/default.jinja", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    copies = [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "M.gguf",
        "original/a.json",
        "4bit/model.safetensors",
    ]
    folder.files |= {name: name.encode() for name in wanted + copies}
    assert load_weights("owner/M")
    assert set(wanted) <= set(folder.sent) and not set(copies) & set(folder.sent)


def test_a_cached_model_is_opened_in_silence(folder, capfd, caplog):
    first = load_weights("owner/M").folder
    capfd.readouterr(), caplog.clear(), folder.sent.clear()
    assert load_weights("owner/M").folder == first
    folder.go_offline()
    (first / "tokenizer.json").unlink()  # transformers fetches only what it needs
    assert load_weights("owner/M").folder == first
    assert capfd.readouterr() == ("", "") and not caplog.text and not folder.sent


@pytest.mark.parametrize(
    ("changes", "load", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, load_weights, "bitsandbytes"),
        ({"model_type": "mamba"}, iron.llm.load, "mamba"),
        ({"attn_logit_softcapping": 50}, iron.llm.load, "attn_logit_softcapping"),
    ],
)
def test_a_model_is_refused_before_its_weights_come(folder, changes, load, cause):
    folder.files["config.json"] = json.dumps(json.loads(folder.files["config.json"]) | changes).encode()
    with pytest.raises(CheckpointError, match=cause):
        load("owner/M")
    assert "config.json" in folder.sent and "model.safetensors" not in folder.sent


def test_a_gguf_model_is_refused_by_its_architecture(ggufs):
    ggufs.architecture = "mamba"
    with pytest.raises(UnsupportedModelError, match=r"M-Q4_K_M\.gguf: general\.architecture is 'mamba'"):
        iron.llm.load("owner/M")
    assert not ggufs.sent
    ggufs.architecture = "llama"
    with pytest.raises(CheckpointError, match="embedding_length must be an integer"):
        iron.llm.load("owner/M")
    assert ggufs.sent == ["M-Q4_K_M.gguf"]
