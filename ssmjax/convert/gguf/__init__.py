"""A model as one GGUF file, in float32, for llama.cpp."""

from pathlib import Path
from types import ModuleType

import numpy as np

from ssmjax.convert.gguf.architectures import architecture
from ssmjax.convert.gguf.tokens import describe_tokens
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel
from ssmjax.reporting import Reporter


def write(trained: TrainedModel, file: Path, reporter: Reporter) -> None:
    found = architecture(trained.model, trained.params)
    tokens, gguf = describe_tokens(trained.tokenizer, reporter), _library()
    size, writer = trained.tokenizer.vocabulary_size, gguf.GGUFWriter(file, found.name)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    entries = {f"{found.name}.{key}": value for key, value in (found.sizes | {"vocab_size": size}).items()}
    for key, value in (entries | {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    if template := trained.tokenizer.chat_template:
        writer.add_chat_template(template.text)
    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[found.name], found.sizes["block_count"])
    for theirs, tensor in found.tensors.items():
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        # Rows that only pad the vocabulary are left out: we never draw them, and llama.cpp would.
        rows = tensor[:size] if name in ("token_embd.weight", "output.weight") else tensor
        writer.add_tensor(name, np.asarray(rows, np.float32))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _library() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise UserError("Writing GGUF needs the gguf package. Run: pip install gguf") from error
    return gguf
