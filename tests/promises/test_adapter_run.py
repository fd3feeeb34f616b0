"""A stored run with frozen weights outside its checkpoints, and a chat template. Never regenerate that folder."""

import json
import shutil

import pytest

import ssmjax
from tests.support import DATA, losses

STORED = DATA / "adapter_run_format_1"


@pytest.mark.slow
def test_it_opens_chats_and_resumes(tmp_path):
    run, expected = (
        shutil.copytree(STORED / "run", tmp_path / "run"),
        json.loads((STORED / "expected.json").read_text()),
    )
    trained = ssmjax.load(run)
    assert trained.activations("the cat").logits[-1].tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert trained.chat("say cat", temperature=0, max_tokens=8) == expected["reply"]
    ssmjax.resume(run, data=STORED / "chats.jsonl")
    assert [loss for *_, loss in losses(run)] == pytest.approx(expected["losses"], rel=1e-3)
