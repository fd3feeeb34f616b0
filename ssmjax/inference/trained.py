"""The one type for a model with its weights: loaded, imported, new, or changed by the user."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.data.counts import HeldOut
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.conversations import offered_tools
from ssmjax.inference.decoding import spare_bytes
from ssmjax.inference.drafting import Drafted, sample_with_drafts
from ssmjax.inference.prefix_cache import PrefixCache
from ssmjax.inference.sampling import REPLY_TOKENS, Sampling, complete, generate, reply, sampling_for
from ssmjax.models.contract import Activations, LanguageModel
from ssmjax.models.dlm.foresight import Rollout
from ssmjax.models.registry import check_named, model_settings
from ssmjax.models.storage import cast_for_decoding
from ssmjax.runs.folder import RunFolder, describe_run
from ssmjax.runs.manifest import IMPORTED
from ssmjax.runs.snapshots import Progress
from ssmjax.settings.schema import Settings

Objects = Sequence[Mapping[str, Any]]

_DEFAULT_WINDOW = 128
_LONGEST_DEFAULT_WINDOW = 2048  # a published context can be far too long to read at once
_LONGEST_ROLLOUT, _MOST_STEPS = 100_000, 1000
_activations = jax.jit(lambda model, *arguments: model.activations(*arguments), static_argnums=0)


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """What `load` and `new_model` return. It can take a run's place in `evaluate`, `export`, `init_from` and so on."""

    model: LanguageModel
    params: Params  # NumPy arrays, for the parts that have been trained or imported
    tokenizer: Tokenizer
    settings: Settings
    progress: Progress = field(default_factory=Progress)
    origin: dict[str, Any] = field(default_factory=lambda: {"recipe": IMPORTED})  # and perhaps hashes and parents
    path: Path | None = None  # the run or export that holds these very weights
    read_held_out: Callable[[], HeldOut] = HeldOut  # on demand, so that sampling works even if that file is damaged
    _names: Collection[str] | None = None  # of the weights. `dataclasses.replace` passes it on, which marks a copy

    def __post_init__(self) -> None:
        if self._names is not None:
            object.__setattr__(self, "params", _checked_params(self.params, self.model, self._names))
            object.__setattr__(self, "progress", dataclasses.replace(self.progress, val_loss=None))
            object.__setattr__(self, "path", None)
        object.__setattr__(self, "_names", list(arrays.flatten(self.params)))

    def __str__(self) -> str:
        return str(self.path or "The model in memory")

    def with_params(self, params: Params) -> "TrainedModel":
        """A copy with other weights, as NumPy or JAX arrays. Their names and shapes must be the model's."""
        return dataclasses.replace(self, params=params)

    def save(self, out: str | Path) -> Path:
        """Make a new run of these weights and their tokenizer, with none of their text. Returns its path."""
        self.check_class()
        folder, parents = RunFolder(out), {part: arrays.digest(values) for part, values in self.params.items()}
        # What the settings leave open, such as the sizes of parts that are absent, stays open for `init_from`.
        sizes = {key: it for key, it in model_settings(self.settings, self.model).items() if key in self.settings.model}
        settings = dataclasses.replace(self.settings, model=sizes)
        # By the data's hashes, `load` knows the held-out text again in the files that the settings name.
        hashes = self.origin.get("hashes", {}) | {"tokenizer": self.tokenizer.fingerprint}
        manifest = describe_run(IMPORTED, settings, hashes, parents, {})
        window = self.window if settings.stages else self.progress.window
        with folder.claim():
            folder.check_new()
            folder.create(
                manifest, settings, self.tokenizer, self.params, steps=self.progress.part_steps, window=window
            )
        return folder.path

    def check_class(self) -> None:
        check_named(self.model, self.settings.model["name"])

    def sample(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> str:
        """The continuation of `prompt`, without the prompt.

        An option that is left out has the model's own default, if it was imported with one. Otherwise `max_tokens`
        is 200 and `temperature` is 0.8.

        Args:
            max_tokens: The most tokens to generate. An end-of-text token also ends the text.
            temperature: 0 always takes the likeliest token.
            top_k: Choose among this many of the likeliest tokens.
            top_p: Choose among the likeliest tokens whose probabilities add up to this.
            min_p: Choose among the tokens that are at least this share as likely as the likeliest.
            repetition_penalty: Above 1, makes the tokens of the text so far less likely.
            stop: End before this text, or before any of these.
            seed: The same seed gives the same text.
        """
        return complete(self.model, self.language_params, self.tokenizer, [prompt], self._sampling(locals()))[0]

    def sample_many(
        self,
        prompts: Sequence[str],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> list[str]:
        """The continuations of several prompts, generated as one batch. `sample` describes the options."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return complete(self.model, self.language_params, self.tokenizer, prompts, self._sampling(locals()))

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """What `sample` returns for the same options, in pieces as they are generated."""
        pieces = generate(self.model, self.language_params, self.tokenizer, [prompt], self._sampling(locals()))
        return (piece for _, piece in pieces)

    def chat(self, messages: str | Objects, *, tools: Objects | None = None, **options: Any) -> str:
        """The assistant's reply to a user's text, or to a list of `{"role": ..., "content": ...}`.

        It takes the options of `sample`. If the messages go on from those of the last call, only the new ones are read.
        A last message of the assistant is continued. `tools` go to the chat template, and a call comes back as the
        text that the model wrote.
        """
        return "".join(self.stream_chat(messages, tools=tools, **options))

    def stream_chat(self, messages: str | Objects, *, tools: Objects | None = None, **options: Any) -> Iterator[str]:
        """What `chat` returns, in pieces as they are generated."""
        sampling = sampling_for(self.tokenizer, options, max_tokens=REPLY_TOKENS)
        turns = read_messages(messages)
        limit = self.model.context_limit()
        prompt = prompt_ids(self.tokenizer, turns, limit, tools=offered_tools({"tools": tools}))
        sampling = sampling.within(limit, len(prompt))
        continues = turns[-1].role == "assistant"
        return reply(self.model, self.language_params, self.tokenizer, prompt, sampling, self._prefixes, continues)

    def draft(self, prompt: str = "", **options: Any) -> Drafted:
        """A DLM's `sample`, with its options, decoded with the adapter's drafts. Also says what those gained."""
        model, params = self._with_later_parts("Drafting", "drafter", "latent", "adapter")
        return sample_with_drafts(model, params, self.tokenizer, prompt, sampling_for(self.tokenizer, options))

    def roll_out(self, text: str, steps: int = 8) -> Rollout:
        """Run a DLM's latent part on its own predictions for `steps`, from every position of `text`.

        `errors[k]` is the mean squared error k + 1 steps ahead, and `copy_errors` and `variance` are its baselines.
        `states` are the predicted states past the end of the text.
        """
        if not isinstance(text, str):
            raise UserError(f"roll_out reads text, and was given a {type(text).__name__}. Decode ids first.")
        model, params = self._with_later_parts("Rolling out", "roll_out", "latent")
        tokens = self.tokenizer.encode(text)
        if not (isinstance(steps, int | np.integer) and 1 <= steps <= _MOST_STEPS):
            raise UserError(f"steps is {steps!r}. Give a whole number from 1 to {_MOST_STEPS:,}.")
        if not steps < len(tokens) <= _LONGEST_ROLLOUT:
            raise UserError(f"The text has {len(tokens):,} tokens. Give from {steps + 1:,} to {_LONGEST_ROLLOUT:,}.")
        return jax.device_get(model.roll_out(params, tokens, int(steps)))

    def activations(self, text: str) -> Activations:
        """What the model computes as it reads `text`, as NumPy arrays with one row for each of its tokens.

        `logits` is `[time, vocabulary]`, and `outputs[n]` is block n's output, `[time, width]`.
        `states[n]` is that block's state after the last token, and `sown[n]` holds what it sowed, by name.
        """
        tokens = self.tokenizer.encode(text).astype(np.int32)
        if not len(tokens):
            raise UserError("The text is empty. Give at least one token.")
        if len(tokens) > (limit := self.model.context_limit() or len(tokens)):
            raise UserError(f"This model reads at most {limit:,} tokens, not {len(tokens):,}. Give a shorter text.")
        params = self.params | self.language_params  # a DLM's later parts may sow too
        found = jax.tree.map(_only_row, _activations(self.model, params, tokens[None]))
        return found._replace(logits=found.logits[:, : self.tokenizer.vocabulary_size])

    @property
    def window(self) -> int:
        """The length of window that the weights were last trained on or, where that is unknown, one that suits."""
        stages, progress = self.settings.stages, self.progress
        trained = progress.window or (stages[progress.position - 1].seq_len if stages else None)
        return trained or min(self.model.context_limit() or _DEFAULT_WINDOW, _LONGEST_DEFAULT_WINDOW)

    @cached_property
    def language_params(self) -> Params:
        parts = self.model.language_parts()
        if missing := [name for name in parts if name not in self.params]:
            raise UserError(f"This run cannot produce text without its {', '.join(missing)}. Train that first.")
        return cast_for_decoding(self.model, {name: self.params[name] for name in parts})

    @cached_property
    def _prefixes(self) -> PrefixCache:
        return PrefixCache(1, spare_bytes(self.model) // 3)

    def _with_later_parts(self, use: str, method: str, *parts: str) -> tuple[Any, Params]:
        if not hasattr(self.model, method):
            raise UserError(f"{use} needs the DLM's {' and '.join(parts)}, and this is another model. Train `dlm`.")
        if missing := [name for name in parts if name not in self.params]:
            raise UserError(f"{use} needs the {' and '.join(missing)}, which this run lacks. Train that first.")
        return self.model, self.language_params | jax.device_put({name: self.params[name] for name in parts})

    def _sampling(self, arguments: Mapping[str, Any]) -> Sampling:
        options = {name: value for name, value in arguments.items() if name in Sampling.__dataclass_fields__}
        return sampling_for(self.tokenizer, options)


def _only_row(batch: jax.Array) -> np.ndarray:
    """A sown value may have no batch axis."""
    return np.asarray(batch)[0] if batch.shape[:1] == (1,) else np.asarray(batch)


def _checked_params(params: Params, model: LanguageModel, before: Collection[str]) -> Params:
    """As float32 NumPy arrays. Of the names that were there `before`, only a whole optional part may be left out."""
    if not isinstance(params, Mapping):
        raise UserError(f"The new params are a {type(params).__name__}. Give nested dictionaries, as in `.params`.")
    given, plan = arrays.flatten(params), arrays.flatten(model.plan())
    if extra := [name for name in given if name not in plan]:
        raise UserError(f"The model has no weight {extra[0]}. Give the names that `.params` has.")
    parts, groups = {*params, *model.language_parts()}, {name.rpartition(".")[0] for name in given}
    for name, planned in plan.items():
        if name in given:
            given[name] = weight = np.asarray(given[name])
            if not planned.accepts(weight.shape) or "float" not in weight.dtype.name:
                raise UserError(
                    f"The new {name} is {weight.dtype} of shape {weight.shape}. Give floats of shape {planned.shape}."
                )
        elif name.rpartition(".")[0] in groups or (name in before and name.partition(".")[0] in parts):
            raise UserError(f"The new params lack {name}. Give every weight, also those that did not change.")
    return arrays.unflatten({name: weight.astype(np.float32, copy=False) for name, weight in given.items()})
