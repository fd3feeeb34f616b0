"""Gated DeltaNet and attention in turn, at about 125M parameters, with the data and optimizer of ssm-base."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "muon", "learning_rate": 0.01, "weight_decay": 0.03, "momentum": 0.95, "clip": 1.0}
    optimizer |= {"adam_learning_rate": 0.003, "beta2": 0.95}
    schedule = {"name": "wsd", "warmup_steps": 200, "decay_fraction": 0.4}
    # 2.6 billion tokens: about 20 for each parameter.
    size = {"steps": 20_000, "batch_size": 16, "accumulation": 16, "seq_len": 512}
    config = ConfigDict()
    config.model = {
        "name": "stack",
        "depth": 14,
        "width": 768,
        "heads": 12,
        "context": 512,
        "mixers": ["deltanet", "attention"],
        "mixer_options": {"chunk": 64, "query_key_norm": True},  # the norms make it a Qwen3.5 to other programs
    }
    config.data = {"tokenizer": "bpe:32768"}
    config.evaluation = {"every_steps": 500}
    config.samples = {"every_steps": 500}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
