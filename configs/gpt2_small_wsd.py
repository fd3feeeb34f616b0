"""A GPT-2 small of 136M parameters with a long context, for a large JSONL corpus on a GPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    model = {"name": "gpt", "depth": 12, "width": 768, "heads": 12, "context": 2500, "vocabulary_size": 32_000}
    model |= {"norm_bias": True, "linear_bias": True, "tied": False}
    optimizer = {"name": "adamw", "learning_rate": 2e-4, "beta2": 0.95, "weight_decay": 0.1, "clip": 1.0}
    # 500 steps of warm-up, 7,000 at the peak and 2,500 of decay.
    schedule = {"name": "wsd", "warmup_steps": 500, "decay_fraction": 0.25, "final_factor": 0.05}
    size = {"steps": 10_000, "batch_size": 6, "accumulation": 16, "seq_len": 2500}
    config = ConfigDict()
    config.model = model
    config.data = {"tokenizer": "bpe:32000", "field": "text"}
    config.precision = "bf16"
    config.seed = 1337
    config.save = {"every_steps": 500}
    config.stages = [{"name": "pretrain", **size, "optimizer": optimizer, "schedule": schedule}]
    return config
