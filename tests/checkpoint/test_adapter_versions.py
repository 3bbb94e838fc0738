"""An adapter's record of its model has a version, and a later version is not misread."""

import json

import pytest

import blockspread as bs
from support import tuning


def test_a_later_version_is_refused(tmp_path):
    base = tuning.save_model(tmp_path / "base", "causal-lm")
    bs.load(base).add_lora().save_adapter(tmp_path / "adapter")
    path = tmp_path / "adapter/blockspread.json"
    record = json.loads(path.read_text())
    assert record["version"] == 1
    path.write_text(json.dumps({**record, "version": 2}))
    with pytest.raises(bs.CheckpointError, match="has version 2, but this blockspread reads"):
        bs.load(tmp_path / "adapter")
