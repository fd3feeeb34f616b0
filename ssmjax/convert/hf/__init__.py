"""Models to and from the folders of Hugging Face's transformers."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes

from ssmjax.arrays import Params, flatten
from ssmjax.convert import vocabulary
from ssmjax.convert.checks import imported
from ssmjax.convert.hf import generation, idle_block, layout, special_tokens
from ssmjax.convert.hf.config import CONFIG, Config
from ssmjax.convert.hf.families import family_of, language_config, read_model
from ssmjax.convert.hf.family import Family
from ssmjax.convert.hf.generation import GENERATION_CONFIG
from ssmjax.convert.hf.peft import ADAPTER_CONFIG, Adapter
from ssmjax.convert.hf.sources import Source, locate
from ssmjax.convert.hf.tokenizer_files import UNREADABLE, TokenizerFiles, splits_as
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.errors import UserError
from ssmjax.formats import tensors
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.stack import Stack
from ssmjax.models.storage import large_matrices
from ssmjax.reporting import Reporter

__all__ = ["ADAPTER_CONFIG", "CONFIG", "locate", "read", "write"]


def write(trained: TrainedModel, folder: Path, reporter: Reporter) -> None:
    family, model = family_of(trained.model, "hf")
    model, params = idle_block.added(family, model, trained.params)
    ids = special_tokens.stated(trained.tokenizer)
    tensors.write_tensors(folder / tensors.WEIGHTS, layout.write_weights(family, model, params))
    vocabulary.save_for_transformers(trained.tokenizer, trained.model.context_limit(), folder)
    tensors.write_json(folder / CONFIG, family.write_config(model) | ids)
    if trained.tokenizer.generation:
        tensors.write_json(folder / GENERATION_CONFIG, {**trained.tokenizer.generation, **ids})
    if family.forces_tokenizer_class and not splits_as(family.tokenizer_class, trained.tokenizer):
        reporter.warn(
            f"For a {family.model_type}, AutoTokenizer splits text by its own rules, which are not this run's. "
            "Load the tokenizer with PreTrainedTokenizerFast.from_pretrained."
        )


def read(sources: Sequence[Source], tokenizer: Tokenizer | None, reporter: Reporter) -> TrainedModel:
    """`sources` are what `locate` found. An adapter's own tokenizer and sampling settings beat those of its base."""
    top, base = sources[0], sources[-1]
    assert base.weights
    family, model = read_model(base.folder / CONFIG)
    sampled_by = top.folder if (top.folder / GENERATION_CONFIG).is_file() else base.folder
    sampling = generation.read(sampled_by)
    model, params = _read_weights(family, model, base.weights, top.adapter)
    config = language_config(base.folder / CONFIG)
    if config.get("vision_config"):
        reporter.note(f"{base.given} also has a vision tower. Only its model for text is imported.")
    if top.adapter:
        reporter.note(f"The adapter in {top.given} is merged into the weights.")

    owner = next((it for it in sources if vocabulary.has_tokenizer(it.folder) or _unreadable(it)), base)
    files = TokenizerFiles.read(owner.folder, family)
    top_files = files if top is owner else TokenizerFiles.read(top.folder, family)
    template = top_files.template() or files.template()
    tokenizer = tokenizer or _read_tokenizer(owner, files, model.vocabulary_size, reporter)
    configs = [config, Config.read(sampled_by / GENERATION_CONFIG)]
    special_tokens.adopt(tokenizer, files, template, configs, family, reporter)
    tokenizer.generation = sampling
    found = imported(family.model, model, params, tokenizer, f"`ssmjax import hf {top.given} --out RUN --tokenizer`")
    if not _is_in_bf16(model, params):
        return found
    return TrainedModel(model, params, tokenizer, dataclasses.replace(found.settings, precision="auto"))


def _is_in_bf16(model: Stack, params: Params) -> bool:
    """Whether holding its matrices in bf16 would round nothing."""
    weights = flatten(params)
    return all(weights[name].dtype == ml_dtypes.bfloat16 for name in large_matrices(model))


def _read_weights(family: Family, model: Stack, file: Path, adapter: Adapter | None) -> tuple[Stack, Params]:
    found, table = layout.plain_tensors(family, file), family.places["embedding.tokens"]
    if adapter:
        before = found.get(table)
        adapter.merge_into(found, family, layout.is_tied(model))
        if before is not None and found[table].shape != before.shape:  # the adapter brings tokens of its own
            model = dataclasses.replace(model, vocabulary_size=len(found[table]))
    return idle_block.removed(*layout.read_weights(family, model, found, file))


def _read_tokenizer(source: Source, files: TokenizerFiles, rows: int, reporter: Reporter) -> Tokenizer:
    tokenizer = vocabulary.find_tokenizer(source.folder, source.name)
    if isinstance(tokenizer, SubwordTokenizer) and not tokenizer.is_stored:
        return files.completed(tokenizer, rows, reporter)
    if not tokenizer and (unreadable := _unreadable(source)):
        raise UserError(
            f"{source.given} has its tokenizer only as {unreadable[0]}, which ssmjax cannot read. Give --tokenizer the "
            f"tokenizer.json that AutoTokenizer's save_pretrained writes for it, or ids:{rows} to do without text."
        )
    return tokenizer or vocabulary.ids_only(rows, source.given, reporter)


def _unreadable(source: Source) -> list[str]:
    return [name for name in UNREADABLE if (source.folder / name).is_file()]
