"""Gated DeltaNet, then attention, at 0.45M parameters, for about a megabyte of text on a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    optimizer = {"name": "muon", "learning_rate": 0.02, "weight_decay": 0.1, "beta2": 0.99, "clip": 1.0}
    schedule = {"name": "wsd", "warmup_steps": 10, "decay_fraction": 0.9}
    size = {"steps": 650, "batch_size": 6, "seq_len": 256}
    config = ConfigDict()
    config.model = {
        "name": "stack",
        "depth": 2,
        "width": 128,
        "heads": 4,
        "context": 256,
        "mixers": ["deltanet", "attention"],
        "mixer_options": {"query_key_norm": True},  # which makes it a Qwen3.5 to other programs
    }
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
