"""Where a model's files are: in one folder, or in an adapter's folder and in that of its base."""

from dataclasses import dataclass
from pathlib import Path

from ssmjax.convert import vocabulary
from ssmjax.convert.hf.config import CONFIG
from ssmjax.convert.hf.families import read_model
from ssmjax.convert.hf.hub import download
from ssmjax.convert.hf.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from ssmjax.errors import UserError, blaming
from ssmjax.formats.tensors import find_weights

_WEIGHTS = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin")


@dataclass(frozen=True)
class Source:
    given: str  # as the user or the adapter wrote it
    folder: Path
    weights: Path | None  # None: it holds only an adapter
    adapter: Adapter | None
    is_local: bool

    @property
    def name(self) -> str:
        """On the hub, or else an absolute path, which cannot pass for such a name."""
        return str(Path(self.given).expanduser().absolute()) if self.is_local else self.given


def locate(given: str | Path, with_tokenizer: bool) -> list[Source]:
    """`given`, which is a path or a name on the hub, and then its base if it is only an adapter."""
    source = _one(given, with_tokenizer)
    if source.weights or not source.adapter:
        return [source]
    config = source.adapter.config
    name = config.typed("base_model_name_or_path", str, "")
    remedy = "Copy the adapter's files into the folder of its base, and import that."
    # An adapter from the hub gets no say in which of this machine's files are read.
    is_local = source.is_local and Path(name).expanduser().exists()
    if not name or (not is_local and config.get("revision", "main") != "main"):
        raise UserError(f"{config.path} names {'a revision of its' if name else 'no'} base model. {remedy}")
    with blaming(f"The base model that {config.path} names"):
        base = _one(name, with_tokenizer and not vocabulary.has_tokenizer(source.folder), may_be_local=is_local)
    if base.adapter:
        raise UserError(f"{name}, the base of {given}, has an adapter of its own. Merge that first, with PEFT.")
    return [source, base]


def _one(given: str | Path, with_tokenizer: bool, may_be_local: bool = True) -> Source:
    path = Path(given).expanduser()
    is_local = may_be_local and path.exists()
    if not is_local:
        path = download(str(given), with_tokenizer)
    folder = path.parent if path.is_file() else path
    adapter = Adapter.read(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).is_file() else None
    if not adapter and (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has {ADAPTER_WEIGHTS} but no {ADAPTER_CONFIG}. Restore that, or remove the adapter.")
    if (folder / CONFIG).is_file():
        read_model(folder / CONFIG)  # first, as mending the weights of a model that is refused would be in vain
    if adapter and (path.is_dir() or path.name == ADAPTER_WEIGHTS):
        others = sorted(file for pattern in _WEIGHTS for file in folder.glob(pattern) if file.name != ADAPTER_WEIGHTS)
        if not others:
            return Source(str(given), folder, None, adapter, is_local)
        path = others[0] if len(others) == 1 else folder
    weights = find_weights(path)
    if weights.name == ADAPTER_WEIGHTS:  # so its base is in pickles
        find_weights(others[0])
    if weights.suffix == ".json" and not weights.name.endswith(".index.json"):
        raise UserError(f"{weights} holds no weights. Give its folder, {folder}.")
    return Source(str(given), folder, weights, adapter, is_local)
