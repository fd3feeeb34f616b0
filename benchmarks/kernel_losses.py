"""The largest gap between the losses of 20 steps through a kernel and without it. A CPU interprets the kernels.

python benchmarks/kernel_losses.py TEXT [PRECISION]
"""

import sys
import tempfile
from pathlib import Path

import ssmjax

STEPS = {"steps": 20, "batch_size": 2, "samples.tokens": 0, "data.validation_fraction": 0}
STACK = {"model.depth": 1, "model.width": 32, "model.heads": 2, "seq_len": 70}
CELL = "import jax.numpy as jnp\n\ndef cell(state, decay, drive):\n    return jnp.tanh(decay * state + drive)\n"


def gap(text: str, folder: Path, mixer: str, precision: str) -> float:
    recipe, settings = "transformer-small", STACK | {"model.mixers": mixer}
    if mixer == "dlm":
        recipe, settings = "dlm", {"model.width": 16, "model.rank": 8, "seq_len": 16}
    setting, plain = ("attention", "plain") if mixer == "attention" else ("scan", "lax")

    def losses(form: str) -> list[float]:
        changes = STEPS | settings | {setting: form, "precision": precision}
        run = ssmjax.train(recipe, data=text, out=tempfile.mkdtemp(dir=folder), settings=changes).run
        return [line["loss"] for line in ssmjax.read_metrics(run)]

    return max(abs(ours - theirs) for ours, theirs in zip(losses("kernel"), losses(plain), strict=True))


def main(text: str, precision: str = "fp32") -> None:
    manual = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cell.py").write_text(CELL)
        (folder / "gated.py").write_text(manual.split("# gated.py\n")[1].split("```")[0])
        own = [f"{folder / 'gated.py'}:Gated", f"{folder / 'cell.py'}:cell"]
        for mixer in ("mamba2", "deltanet", "kda", "deltaproduct", *own, "exclusive", "dlm", "attention"):
            print(f"{Path(mixer).name}: {gap(text, folder, mixer, precision):.1e}", flush=True)


if __name__ == "__main__":
    ssmjax.tune_process()
    main(*sys.argv[1:])
