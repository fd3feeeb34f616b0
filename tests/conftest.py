import gc
import json
import os
import re
import shutil
import tempfile
from importlib import metadata

import pytest
from hypothesis import settings

import ssmjax

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
OWN_ENVIRONMENT = {"browser", "gpu_compiler", "peers"}


def pytest_configure(config):
    """Keep the tests, and the processes they start, out of the user's caches. They share compiled programs.

    Several calls of pytest share those too, if SSMJAX_TEST_CACHE names a folder.
    """
    gc.set_threshold(100_000)  # as the command line does: tracing makes many objects and little garbage
    if hasattr(config, "workerinput"):
        return
    cache = tempfile.mkdtemp(prefix="ssmjax-tests-")
    os.environ["SSMJAX_CACHE"] = cache
    shared = os.environ.get("SSMJAX_TEST_CACHE") or cache
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.abspath(f"{shared}/jaxlib-{metadata.version('jaxlib')}")
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"  # with a limit, each new entry reads all the others
    ssmjax.tune_process()  # as the command line does, so that runs here and in child processes agree bit for bit
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    """A -m replaces the default one, so `-m numerical` alone would select the slow tests and PyTorch's too."""
    named = set(re.findall(r"\w+", config.option.markexpr))

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        return not named or (marks & OWN_ENVIRONMENT or marks & {"slow"}) <= named

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tests.support import story

    path = tmp_path_factory.mktemp("corpus") / "story.txt"
    path.write_text(story(3000))
    return path


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    from tests.support import conversations

    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, conversations())))
    return path


@pytest.fixture(scope="session")
def chat_run(corpus, chats, tmp_path_factory):
    from tests.support import SMALL_SSM

    source = ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM | {"model.width": 32})
    settings = {"steps": 200, "optimizer.learning_rate": 0.02, "precision": "fp32", "batch_size": 3}
    settings["data.split"] = "end"  # the few kinds of conversation would all fall on one side
    out = tmp_path_factory.mktemp("chat") / "talker"
    return ssmjax.train("chat", data=chats, out=out, init_from=source, settings=settings).run


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""
    from ssmjax.cli.main import run

    def call(*arguments, status=0):
        capsys.readouterr()
        actual = run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert actual == status, printed.err
        if status == 2:
            assert printed.err.splitlines()[-1].startswith("error: ")
        return printed

    return call
