"""`--init-from`: a run takes over another's model and tokenizer, and enlarges them where it needs to."""

import dataclasses
import json
from collections.abc import Collection

from ssmjax.arrays import Params
from ssmjax.data import corpus, mixture
from ssmjax.data.chat import with_chat_format
from ssmjax.data.tokenizers import Tokenizer, is_learned, named_tokenizer
from ssmjax.data.tokenizers.extending import extends, inheriting, with_characters, with_tokens
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.growing import grown
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.chat import Chat
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import Settings


def warm_start(
    settings: Settings, source: TrainedModel, changed: Collection[str], reporter: Reporter, will_train: bool = True
) -> tuple[Settings, Tokenizer, Params]:
    """The settings, tokenizer and weights to start from. `changed` holds the keys that the user set."""
    of_examples = [it.name for it in settings.stages if not build_objective(it).reads_text]
    if "seq_len" in changed and len(of_examples) == len(settings.stages):
        raise UserError("Examples have no --seq-len. For decisions or chat, use --set objective.context_tokens=N.")
    # Evaluating their run on text does need a window.
    stages = tuple(
        dataclasses.replace(it, seq_len=source.window) if it.name in of_examples else it for it in settings.stages
    )
    settings = dataclasses.replace(settings, model=_model(settings, source, changed), stages=stages)
    tokenizer = _tokenizer(settings, source, "data.tokenizer" in changed, reporter)
    if new := tokenizer.vocabulary_size - source.tokenizer.vocabulary_size:
        reporter.note(f"The vocabulary gains {new:,} tokens, and so has {tokenizer.vocabulary_size:,}.")

    model, weights = source.model, source.params
    sizes = {"vocabulary_size": max(model.vocabulary_size, tokenizer.vocabulary_size)}
    if (limit := model.context_limit()) and "context" in settings.model:
        may_grow = "context" in model.adjustable or any(key.endswith("seq_len") for key in changed)
        windows = [it.seq_len for it in stages if may_grow and "model.context" not in changed]
        sizes["context"] = max([build_model(settings, 1).context, *windows])  # type: ignore[attr-defined]
        if sizes["context"] < limit and "context" not in model.adjustable:
            raise UserError(f"--init-from has a model.context of {limit}, which can only grow. Leave that setting out.")
        if sizes["context"] > limit:
            reporter.note(f"The context grows from {limit:,} to {sizes['context']:,} tokens.")
    # A new token starts as the mean of the others, which hardly moves their odds. New positions repeat the old ones.
    for name, size in sizes.items():
        larger = dataclasses.replace(model, **{name: size})  # type: ignore[arg-type]
        model, weights = larger, grown(weights, model, larger, "wrap" if name == "context" else "mean")
    data = dataclasses.replace(settings.data, tokenizer=source.settings.data.tokenizer)
    return dataclasses.replace(settings, model=settings.model | sizes, data=data), tokenizer, weights


def _model(settings: Settings, source: TrainedModel, changed: Collection[str]) -> dict:
    theirs, ours = source.settings, settings.model
    if ours.get("name", theirs.model["name"]).rpartition(":")[2] != theirs.model["name"].rpartition(":")[2]:
        raise UserError(
            f"--init-from holds a {theirs.model['name']} model, but the recipe trains a {ours['name']} one. "
            "Choose a recipe for that model."
        )
    model = json.loads(json.dumps(model_settings(theirs, source.model)))  # with the settings that it predates
    changed = {".".join(key.split(".")[:2]) for key in changed}
    for name, value in ours.items():
        if name == "context" and name in model and (source.model.context_limit() or name in source.model.adjustable):
            model[name] = value if "model.context" in changed else model[name]  # a recipe's own would shorten it
        elif name in source.model.adjustable or name not in model:
            model[name] = value
        elif f"model.{name}" in changed and str(value).lower() != str(model[name]).lower():
            raise UserError(f"--init-from fixes model.{name} at {model[name]}. Leave that setting out.")
    return model


def _tokenizer(settings: Settings, source: TrainedModel, is_named: bool, reporter: Reporter) -> Tokenizer:
    data, tokenizer = settings.data, source.tokenizer
    if is_named and data.tokenizer not in (source.settings.data.tokenizer, tokenizer.name):
        if is_learned(data.tokenizer) or not extends(larger := named_tokenizer(data.tokenizer), tokenizer):
            raise UserError(
                f"--init-from brings its own tokenizer, {tokenizer.name}, and {data.tokenizer} does not keep its ids. "
                "Leave --tokenizer out. To enlarge the vocabulary, use --set data.add_tokens=A,B."
            )
        tokenizer = inheriting(larger, tokenizer)
    chats = [it for it in settings.stages if isinstance(build_objective(it), Chat)]
    if isinstance(tokenizer, CharacterTokenizer):
        of_text = [it for it in settings.stages if it in chats or build_objective(it).reads_text]
        readings = [own for _, own in mixture.split_settings(data).values()] if of_text else []
        readings += [dataclasses.replace(data, paths=it.paths, validation_paths=()) for it in of_text if it.paths]
        tokenizer = with_characters(tokenizer, "".join(corpus.alphabet(it, reporter) for it in readings))
    tokenizer = with_tokens(tokenizer, data.add_tokens)
    return with_chat_format(tokenizer) if chats else tokenizer
