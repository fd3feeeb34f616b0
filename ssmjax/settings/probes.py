"""How each probe trains: at a size for a CPU, and at the published one. `docs/probes.md` lists both."""

from typing import Any, NamedTuple

from ssmjax.settings import overrides

_SMALL: dict[str, dict[str, Any]] = {
    "recall": {"steps": 500, "batch_size": 32, "model.width": 64, "optimizer.learning_rate": 0.005},
    "parity": {"steps": 600},
    "modular": {"steps": 1500},
    "permutations": {"steps": 1500},
    "copying": {"steps": 1000},
    "induction": {"steps": 600, "batch_size": 32},
}
# bf16 rounds away what some mixers track, and sizes are matched by the MLP, so every block needs one.
_FAIR = {"precision": "fp32", "model.without_mlp": []}
_SIZES = ("seq_len", "model.width", "batch_size", "steps")
# Those sizes, the objective's settings, and the lengths to test at.
_PUBLISHED: dict[str, tuple[tuple[int, ...], dict[str, int], tuple[int, ...]]] = {
    "recall": ((256, 128, 256, 25_000), {"pairs": 16, "symbols": 4096}, (512, 1024)),
    "parity": ((40, 128, 256, 20_000), {}, (64, 128, 256)),
    "modular": ((40, 128, 256, 20_000), {"modulus": 5}, (64, 128, 256)),
    "permutations": ((32, 128, 256, 20_000), {"items": 5}, (64, 128, 256, 512)),
    "copying": ((4096, 64, 64, 400_000), {"items": 16}, (8192,)),
    "induction": ((256, 64, 8, 204_800), {}, (64, 1024, 4096, 16_384)),
}


class ProbeDefaults(NamedTuple):
    recipe: dict[str, Any]  # it lacks its mixers
    mixer_options: dict[str, int]  # for every mixer that has them: its own defaults are meant for wider models
    lengths: tuple[int, ...]  # to test at; none: multiples of the trained one


def probe_defaults(task: str, published: bool, is_fair: bool = True) -> ProbeDefaults:
    """A folder that was begun before probes were fair goes on without `_FAIR`."""
    optimizer = {"name": "muon", "learning_rate": 0.01, "beta2": 0.99, "clip": 1.0}
    optimizer["skip_limit"] = 2**31  # a rate that diverges is a result, and must not end the other trials
    stage = {"name": task, "objective": {"name": task}, "batch_size": 16, "seq_len": 32}
    recipe = {
        "model": {"name": "ssm", "width": 32},
        "stages": [stage | {"optimizer": optimizer, "schedule": {"name": "wsd", "warmup_steps": 20}}],
        "evaluation": {"every_steps": 1000 if published else 100},
        "save": {"keep": 1, "keep_best": False},
        "samples": {"tokens": 0},
    }
    overrides.merge(recipe, _SMALL[task] | (_FAIR if is_fair else {}))
    if not published:
        return ProbeDefaults(recipe, {"state_size": 32, "head_size": 64 if task == "recall" else 16}, ())
    sizes, objective, lengths = _PUBLISHED[task]
    overrides.merge(recipe, dict(zip(_SIZES, sizes, strict=True)) | {"objective": objective})
    return ProbeDefaults(recipe, {"head_size": 64} if is_fair else {}, lengths)
