import pytest

import ssmjax
from tests.support import DELTA, SMALL_SSM, losses, manual_example


@pytest.mark.slow
def test_it_keeps_the_contract(cli):
    assert "keeps the contract" in cli("check", DELTA).out


@pytest.mark.slow
def test_it_learns_and_samples(corpus, tmp_path):
    settings = SMALL_SSM | {"model.mixers": DELTA, "model.mixer_options.head_size": 8, "steps": 40}
    run = ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "run", settings=settings).run
    assert losses(run)[-1][2] < 2 < 5 < losses(run)[0][2]
    trained = ssmjax.load(run)
    assert trained.params["block_0"]["mixer"]["output"]["kernel"].any()
    assert set(trained.sample("the ", max_tokens=20, temperature=0)) <= set(corpus.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Decaying", "Gated"])
def test_the_manuals_mixers_keep_the_contract(tmp_path, name):
    assert ssmjax.check(f"{manual_example(name.lower() + '.py', tmp_path)}:{name}")["problems"] == {}
