"""A stacked SSM of 121M parameters, for a large corpus and a GPU with 8 GB or more."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    # The rates, decays and batch are those that `auto`'s rule gives this width and this many tokens.
    optimizer = {"name": "muon", "learning_rate": 0.0099, "weight_decay": 0.002, "decay_steps": 40_000, "clip": 1.0}
    optimizer |= {"adam_learning_rate": 0.005, "adam_weight_decay": 0.002, "epsilon": 7.6e-7, "beta2": 0.99}
    schedule = {"name": "wsd", "warmup_steps": 400, "decay_fraction": 0.8}
    # 2.6 billion tokens: about 20 for each parameter.
    size = {"steps": 40_000, "batch_size": 16, "accumulation": 8, "seq_len": 512}
    config = ConfigDict()
    config.model = {"name": "ssm", "depth": 12, "heads": 0}
    config.data = {"tokenizer": "bpe:32768"}
    config.evaluation = {"every_steps": 500}
    config.samples = {"every_steps": 500}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
