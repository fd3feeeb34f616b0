import os
import shutil
import tempfile

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep the tests, and the processes they start, out of the user's caches."""
    cache = tempfile.mkdtemp(prefix="ssmjax-tests-")
    os.environ["SSMJAX_CACHE"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
