"""The best model that we know of for your text and your --budget, which is 10 minutes unless you give one."""

from ml_collections import ConfigDict

from ssmjax.settings import auto


def get_config() -> ConfigDict:
    # `train` puts in the real sizes. These, of a few novels and two cores, are for commands that have none.
    config = ConfigDict(auto.recipe(auto.choose(text_bytes=5e6, operations=1e14)))
    config.budget = "10m"
    return config
