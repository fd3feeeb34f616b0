"""The DLM's parts to and from the checkpoint files of the Elixir notebook."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.data.tokenizers.simple import ByteTokenizer, IdTokenizer
from ssmjax.errors import UserError, blaming
from ssmjax.files import write_atomically
from ssmjax.formats import erlang, nx
from ssmjax.inference.trained import TrainedModel
from ssmjax.reporting import Reporter

Arrays = dict[str, np.ndarray]


def _pair(u: str, v: str, output: str = "D") -> dict[str, str]:
    return {u: f"D rank_{u}", v: f"rank_{u} {output}"}


# Each part's tensors in the order of its tuple, with their axes: V is the vocabulary and D the width.
# The notebook broadcasts an axis marked "?", so a file may give it the length 1.
_TENSORS = {
    "manifold": {"embeddings": "V D"},
    "base": {
        "a": "D?",
        **_pair("bu", "bv"),
        **_pair("cu", "cv"),
        **_pair("du", "dv", "D?"),
        **{"vw": "D V", "vb": "V?", "rb": "V?", "rw": "D V"},
    },
    "latent": {
        "a": "D?",
        **_pair("bu", "bv"),
        **_pair("cu", "cv"),
        **_pair("du", "dv"),
        **_pair("mu1", "mv1"),
        **_pair("mu2", "mv2"),
        **{"vw": "D valve?", "vb": "valve?", "out_w": "D D", "out_b": "D?"},
    },
    "adapter": {"w1": "D hidden", "b1": "hidden?", "w2": "hidden D", "b2": "D?"},
}
# The notebook's manifold tuple goes on past the embeddings, with slots that it never reads.
_UNUSED_SLOTS = {"manifold": 3}


@dataclass(frozen=True)
class NotebookParts:
    params: dict[str, Arrays]
    sizes: dict[str, int | str]
    steps: dict[str, int]


def read_parts(files: Mapping[str, Path]) -> NotebookParts:
    """Read the file of each part, as float32. The manifold must be among them."""
    params: dict[str, Arrays] = {}
    steps: dict[str, int] = {}
    shared: dict[str, int] = {}
    # The base goes first: it is the one part that cannot be mistaken and that fixes both V and D.
    for part in sorted(files, key=lambda part: part != "base"):
        with blaming(f"{files[part]} (given as the {part})"):
            term = nx.load(files[part])
            fields = term if isinstance(term, dict) and "params" in term else {"params": term}
            params[part] = _read_part(part, fields["params"], shared, files.get("base"))
        if (step := _step(fields.get("step"))) is not None:
            steps[part] = step
        if part == "base":
            shared = dict(zip("DV", params["base"]["vw"].shape, strict=True))
    return NotebookParts({part: params[part] for part in _TENSORS if part in params}, _sizes(params), steps)


def _read_part(part: str, slots: Any, shared: dict[str, int], base: Path | None) -> Arrays:
    # The manifold's layout says least, and an adapter fits it when V equals D. So it is tried last.
    for candidate in reversed(_TENSORS):
        try:
            arrays = _name_slots(candidate, slots, shared, base)
        except UserError as error:
            if candidate == part:
                complaint = error
            continue
        if candidate != part:
            raise UserError(
                f"This looks like the {candidate}, but the {part} is {_describe(part)}. "
                f"Give this file as --{candidate}."
            )
        return {name: _float32(name, array) for name, array in arrays.items()}
    raise complaint


def _name_slots(part: str, slots: Any, shared: dict[str, int], base: Path | None) -> Arrays:
    """Name the tensors in a tuple after the part's layout, or say how they depart from it."""
    layout = _TENSORS[part]
    if not isinstance(slots, tuple) or len(slots) != len(layout) + _UNUSED_SLOTS.get(part, 0):
        raise UserError(
            f"Expected {_describe(part)}, bare or in %{{params: ...}}, but found {_summarize(slots)}. "
            "Check that this is the right file."
        )
    lengths, arrays = dict(shared), {}
    for (name, axes), slot in zip(layout.items(), slots, strict=False):
        with blaming(f"tensor {name}"):
            saved = nx.to_array(slot)
            is_vector = " " not in axes and all(length == 1 for length in saved.shape[:-1])
            arrays[name] = saved.reshape(-1) if is_vector else saved
            if not _bind(axes.split(), arrays[name].shape, lengths):
                expected = ", ".join(str(lengths.get(axis, axis)) for axis in _names(axes))
                source = f" to go with the base, {base}" if shared else ""
                raise UserError(
                    f"Expected the shape [{expected}]{source}, but found {list(saved.shape)}. "
                    "Give the files of one model, with their tensors in the notebook's order."
                )
    if lengths.get("valve", lengths["D"]) != lengths["D"]:
        raise UserError(
            f"Expected vw and vb to have 1 or {lengths['D']} channels, but found {lengths['valve']}. "
            "Check that this is the right file."
        )
    return {
        name: np.broadcast_to(array, [lengths.get(axis, 1) for axis in _names(layout[name])])
        for name, array in arrays.items()
    }


def _names(axes: str) -> list[str]:
    return axes.replace("?", "").split()


def _bind(axes: list[str], shape: tuple[int, ...], lengths: dict[str, int]) -> bool:
    """Whether `shape` agrees with the known `lengths`, to which it adds those of its new axes."""
    return len(axes) == len(shape) and all(
        (axis.endswith("?") and length == 1) or lengths.setdefault(axis.rstrip("?"), length) == length
        for axis, length in zip(axes, shape, strict=True)
    )


def _describe(part: str) -> str:
    slots = [*_TENSORS[part], *["_"] * _UNUSED_SLOTS.get(part, 0)]
    return f"a tuple of {len(slots)}, {{{', '.join(slots)}}}"


def _summarize(term: Any) -> str:
    match term:
        case tuple():
            return f"a tuple of {len(term)}"
        case {"data": _, "shape": _}:
            return "a single tensor, as in a dataset"
    return "no tuple"


def _float32(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        raise UserError(f"tensor {name}: Expected real numbers, but found complex ones. Save it as :f32.")
    with np.errstate(all="ignore"):  # An overflow gives an infinity, which is reported below.
        values = array.astype(np.float32, order="C")
    if not np.isfinite(values).all():
        raise UserError(
            f"tensor {name}: Expected finite numbers, but found NaN or infinity. "
            "Use a checkpoint from before the training diverged."
        )
    return values


def _step(term: Any) -> int | None:
    """The step count, which `Nx.serialize` turns into a tensor. It is only a label, so others are dropped."""
    with suppress(UserError):
        step = nx.to_array(term)
        if step.size == 1 and step.dtype.kind in "iuf" and 0 <= step.item() < 2**63:
            return int(step.item())
    return None


def _sizes(params: dict[str, Arrays]) -> dict[str, int | str]:
    vocabulary_size, width = params["manifold"]["embeddings"].shape
    sizes = {"vocabulary_size": vocabulary_size, "width": width}
    if base := params.get("base"):
        sizes["rank"] = base["bu"].shape[1]
    if latent := params.get("latent"):
        sizes["latent_rank"] = latent["bu"].shape[1]
        sizes["valve"] = "scalar" if latent["vw"].shape[1] == 1 else "channel"
    if adapter := params.get("adapter"):
        sizes["adapter_width"] = adapter["w1"].shape[1]
    return sizes


def write(trained: TrainedModel, folder: Path, reporter: Reporter) -> None:
    model: Any = trained.model
    if not hasattr(model, "runs_as_the_notebook"):
        raise UserError("Only a DLM has the notebook's parts. Choose another --format.")
    if not model.runs_as_the_notebook():
        raise UserError(
            f"The notebook would run these weights as a plain DLM, without what {type(model).__name__} changes. "
            "Use --format safetensors, which carries the model's code."
        )
    if not isinstance(trained.tokenizer, ByteTokenizer | IdTokenizer):
        raise UserError(
            f"The notebook's files cannot hold the tokenizer {trained.tokenizer.name}, so its ids would be read as "
            "character codes. Use --format safetensors, or train with --tokenizer ascii."
        )
    if (model.width, model.vocabulary_size) != (512, 128):
        reporter.warn(
            f"The notebook has width 512 and 128 tokens written into it. To use these files, it needs width "
            f"{model.width} and {model.vocabulary_size} tokens."
        )
    write_parts(trained.params, trained.progress.part_steps, folder)


def write_parts(params: Mapping[str, Mapping[str, Any]], steps: Mapping[str, int], out: Path) -> list[Path]:
    """Write each part that is present into the folder `out`, as phase1.bin to phase4.bin."""
    paths = []
    for phase, (part, layout) in enumerate(_TENSORS.items(), start=1):
        if part not in params:
            continue
        arrays = [params[part][name] for name in layout] + [0.0] * _UNUSED_SLOTS.get(part, 0)
        slots = tuple(nx.from_array(np.asarray(array, np.float32)) for array in arrays)
        step = {"step": int(steps[part])} if part in steps else {}
        paths.append(out / f"phase{phase}.bin")
        # The notebook loads the base, and only the base, as a bare tuple.
        write_atomically(paths[-1], erlang.encode(slots if part == "base" else {"params": slots, **step}))
    return paths
