"""A model with its weights and tokenizer, as a run left it."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from ssmjax.arrays import Params
from ssmjax.config import Precision, Settings
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.hardware.devices import start_devices
from ssmjax.inference.sampling import Sampling, complete, generate
from ssmjax.models.contract import LanguageModel
from ssmjax.models.registry import build_model
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.snapshots import Progress
from ssmjax.validation import build


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    model: LanguageModel
    params: Params  # NumPy arrays, for the parts that have been trained or imported
    tokenizer: Tokenizer
    _folder: RunFolder
    _settings: Settings
    _progress: Progress

    def sample(self, prompt: str = "", **options: Any) -> str:
        """The continuation of `prompt`. Options: max_tokens, temperature, top_k, top_p, stop, seed."""
        return self.sample_many([prompt], **options)[0]

    def sample_many(self, prompts: Sequence[str], **options: Any) -> list[str]:
        """The continuations of several prompts, generated as one batch."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return complete(self.model, self._language_params, self.tokenizer, prompts, build(Sampling, options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """What `sample` returns, in pieces as they are generated."""
        pieces = generate(self.model, self._language_params, self.tokenizer, [prompt], build(Sampling, options))
        return (piece for _, piece in pieces)

    @cached_property
    def _language_params(self) -> Params:
        parts = self.model.language_parts()
        if missing := [name for name in parts if name not in self.params]:
            raise UserError(f"This run cannot produce text without its {', '.join(missing)}. Train that first.")
        return jax.device_put({name: self.params[name] for name in parts})


def load(
    run: str | Path, *, checkpoint: str = "latest", precision: Precision | None = None, reporter: Reporter | None = None
) -> TrainedModel:
    """Open a run. `checkpoint` is "latest", "best", or the name of a folder in its `snapshots`.

    `run` may also be the path of such a folder.
    """
    folder = RunFolder(run)
    if folder.path.parent.name == "snapshots" and not folder.exists():
        folder, checkpoint = RunFolder(folder.path.parent.parent), folder.path.name
    settings, tokenizer = folder.settings(), folder.tokenizer()
    if precision is not None:
        settings = build(Settings, dataclasses.asdict(settings) | {"precision": precision})
    snapshot = folder.snapshots.open(checkpoint, reporter or Reporter())
    start_devices()
    model = build_model(settings, tokenizer.vocabulary_size)
    return TrainedModel(model, snapshot.weights(), tokenizer, folder, settings, snapshot.progress)
