"""`--init-from`: a run starts with another's tokenizer, and with every weight that fits its own model."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.data import corpus, mixture
from ssmjax.data.chat import with_chat_format
from ssmjax.data.tokenizers import Tokenizer, is_learned, named_tokenizer
from ssmjax.data.tokenizers.extending import extends, inheriting, with_characters, with_tokens
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel
from ssmjax.models import growing
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import draw
from ssmjax.models.registry import build_model, model_settings, setting_names
from ssmjax.objectives.chat import Chat
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.training import untrained


def warm_start(
    settings: Settings, source: TrainedModel, changes: Mapping[str, Any], reporter: Reporter, will_train: bool = True
) -> tuple[Settings, Tokenizer, Params]:
    """The settings, tokenizer and weights to start from. `changes` are the user's own settings, with dotted keys."""
    of_examples = [it.name for it in settings.stages if not build_objective(it).reads_text]
    if "seq_len" in changes and len(of_examples) == len(settings.stages):
        raise UserError("Examples have no --seq-len. For decisions or chat, use --set objective.context_tokens=N.")
    # Evaluating their run on text does need a window.
    stages = tuple(
        dataclasses.replace(it, seq_len=source.window) if it.name in of_examples else it for it in settings.stages
    )
    settings = with_model_of(dataclasses.replace(settings, stages=stages), source, changes)
    tokenizer = _tokenizer(settings, source, "data.tokenizer" in changes, reporter)
    if new := tokenizer.vocabulary_size - source.tokenizer.vocabulary_size:
        reporter.note(f"The vocabulary gains {new:,} tokens, and so has {tokenizer.vocabulary_size:,}.")

    model = build_model(settings, 1)
    sizes = {"vocabulary_size": max(model.vocabulary_size, tokenizer.vocabulary_size)}
    if model.context_limit() and "context" in settings.model:
        sizes["context"] = _context(settings, model, source.model, changes, reporter)
    model = dataclasses.replace(model, **sizes)  # type: ignore[arg-type]
    data = dataclasses.replace(settings.data, tokenizer=source.settings.data.tokenizer)
    settings = dataclasses.replace(settings, model=settings.model | sizes, data=data)

    found = growing.transfer(*_grown(source, tokenizer, sizes), model)
    if found.missing and not any(weight.ndim > 1 for weight in found.kept.values()):
        raise UserError(
            f"No matrix of --init-from fits this model, because of {_differences(source, model)}. "
            "Leave that setting out, or leave --init-from out to train a new model."
        )
    if will_train and not settings.allow_untrained:
        untrained.check_trained(found.missing, settings, model)
    is_changed = settings.model["name"] != source.settings.model["name"] or found.missing or found.dropped
    if is_changed or any(key.startswith("model.") for key in changes):
        untrained.report(found, model, reporter)
    return settings, tokenizer, draw(arrays.unflatten(found.missing), settings.seed, arrays.unflatten(found.kept))


def with_model_of(settings: Settings, source: TrainedModel, changes: Mapping[str, Any]) -> Settings:
    """The source's model, with what the recipe may adjust, and then with all that the user has set."""
    theirs = source.settings.model["name"]
    name = growing.name_to_train(source.model, theirs, settings.model.get("name", theirs), "model.name" in changes)
    model = json.loads(json.dumps(model_settings(source.settings, source.model)))
    for key, value in settings.model.items():
        if key != "name" and f"model.{key}" not in changes and _is_left_to_the_recipe(source, key, value):
            model[key] = value
    for key in ("recurrence", "mixers"):
        if f"model.{key}" in changes and source.model.block_mixers() and (names := settings.model[key]):
            model = growing.with_other_mixers(model, source.model, [names] if key == "recurrence" else names)
    fields = setting_names(name)
    model = {"name": name} | {key: value for key, value in model.items() if key in fields}
    own = {key: value for key, value in changes.items() if key.startswith("model.") and key != "model.name"}
    return recipes.change(dataclasses.replace(settings, model=model), own)


def _is_left_to_the_recipe(source: TrainedModel, key: str, value: Any) -> bool:
    old = source.model
    if key == "context" and hasattr(old, key):  # a recipe's own would shorten it
        return False
    if key in old.adjustable or key not in {field.name for field in dataclasses.fields(old)}:
        return True
    if key in source.settings.model or old.plan().keys() == source.params.keys():
        return False
    # An import of the first parts alone leaves open whatever shapes only the others.
    before, after = (arrays.flatten(it.plan()) for it in (old, dataclasses.replace(old, **{key: value})))
    reshaped = {name.partition(".")[0] for name, it in after.items() if it.shape != before.get(name, it).shape}
    return bool(reshaped) and reshaped.isdisjoint(source.params)


def _context(settings: Settings, model: Any, old: LanguageModel, changes: Mapping[str, Any], reporter: Reporter) -> int:
    """For a model that has a limit."""
    limit, context = old.context_limit(), model.context
    window = max((stage.seq_len for stage in settings.stages), default=context)
    if "model.context" not in changes:
        if not limit and all(build_objective(stage).reads_text for stage in settings.stages):
            context = window  # its first attention starts as a new model's does
        elif "context" in old.adjustable or any(key.endswith("seq_len") for key in changes):
            context = max(context, window)
    if limit and context < limit and "context" not in old.adjustable:
        raise UserError(f"--init-from has a model.context of {limit}, which can only grow. Leave that setting out.")
    if limit and context > limit:
        reporter.note(f"The context grows from {limit:,} to {context:,} tokens.")
    return context


def _grown(source: TrainedModel, tokenizer: Tokenizer, sizes: Mapping[str, Any]) -> tuple[Params, LanguageModel]:
    """The source's weights and model, at the new model's numbers of tokens and positions."""
    weights, model = source.params, source.model
    # A new token starts as the mean of the others, which hardly moves their odds. New positions repeat the old ones.
    for name, size in sizes.items():
        if getattr(model, name, size) != size:
            larger = dataclasses.replace(model, **{name: size})
            weights = growing.resized(weights, model, larger, "wrap" if name == "context" else "mean")
            model = larger
    known, needed = source.tokenizer.vocabulary_size, tokenizer.vocabulary_size
    if known < min(needed, source.model.vocabulary_size):
        weights = growing.with_spare_rows_filled(weights, model, known, needed)
    return weights, model


def _differences(source: TrainedModel, model: LanguageModel) -> str:
    before, after = dataclasses.asdict(source.model), model_settings(source.settings, model)
    if before.get("width") != after.get("width"):
        return f"model.width, which it has at {before.get('width')}"
    changed = [f"model.{key}" for key, value in after.items() if before.get(key, value) != value]
    return ", ".join(changed) or "model.name"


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
