"""`import` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import reported

commands = typer.Typer()
importers = typer.Typer(help="Make a run from another program's weights.")
commands.add_typer(importers, name="import")

NewRun = Annotated[str, Option("--out", metavar="RUN", help="The new run folder.")]


@importers.command("nx")
def import_nx(
    manifold: Annotated[str, Option(metavar="FILE", help="Phase 1.")],
    out: NewRun,
    base: Annotated[str | None, Option(metavar="FILE", help="Phase 2.")] = None,
    latent: Annotated[str | None, Option(metavar="FILE", help="Phase 3.")] = None,
    adapter: Annotated[str | None, Option(metavar="FILE", help="Phase 4.")] = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Read the Elixir notebook's checkpoints."""
    run = ssmjax.import_nx(manifold=manifold, base=base, latent=latent, adapter=adapter, out=out, tokenizer=tokenizer)
    _print_import(run)


@importers.command("safetensors")
def import_safetensors(
    source: Annotated[str, Argument(metavar="SOURCE", help="A safetensors file with a JSON sidecar, or its folder.")],
    out: NewRun,
    norm: Annotated[str | None, Option(metavar="pre|post", help="Where LayerNorm is.")] = None,
    activation: Annotated[str | None, Option(metavar="gelu|gelu_tanh|relu", help="The MLP's.")] = None,
    norm_epsilon: Annotated[float | None, Option(metavar="NUMBER", help="LayerNorm's. PyTorch's is 1e-5.")] = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Read an export, or a PyTorch trainer's GPT. The options must say what its sidecar does not."""
    chosen: dict[str, Any] = {"norm": norm, "activation": activation, "norm_epsilon": norm_epsilon}
    _print_import(reported(ssmjax.import_safetensors, source, out=out, tokenizer=tokenizer, **chosen))


@importers.command("hf")
def import_hf(
    source: Annotated[str, Argument(metavar="SOURCE", help="A folder, or a hub name such as openai-community/gpt2.")],
    out: NewRun,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Read a GPT-2, Llama, Mistral, Mamba-2, Granite-4.0-H or Qwen of transformers, or a LoRA adapter for one."""
    from ssmjax.api.describe import describe_plan  # it imports JAX

    run = reported(ssmjax.import_hf, source, out=out, tokenizer=tokenizer)
    _print_import(run, describe_plan(run))  # loading it would take more memory than importing did


@importers.command("flat")
def import_flat(
    source: Annotated[str, Argument(metavar="FILE", help="Float32 numbers with no header.")],
    out: NewRun,
    recipe: Annotated[str, Option(metavar="NAME", help="The recipe whose model the file holds.")] = "gpt-tinystories",
    assignments: options.Assignments = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Read a GPT from a headerless file."""
    settings = options.gather(assignments)
    _print_import(reported(ssmjax.import_flat, source, out=out, recipe=recipe, settings=settings, tokenizer=tokenizer))


def _print_import(run: Path, description: dict[str, Any] | None = None) -> None:
    description = description or ssmjax.describe(run)
    printing.print_parts(description)
    model = ", ".join(f"{name} {value}" for name, value in description["settings"]["model"].items() if value)
    print(f"\nImported into {run}: {model}.")


@commands.command()
def export(
    run: options.Run,
    format: Annotated[str, Option(metavar="safetensors|hf|peft|gguf|nx", help="The kind of files to write.")],
    out: Annotated[str, Option(metavar="PATH", help="A new or empty folder. For gguf, a new file.")],
    checkpoint: options.Checkpoint = "latest",
    dtype: Annotated[str, Option(metavar="f32|f16|bf16|q8_0", help="For gguf: the type of its matrices.")] = "f32",
    base: Annotated[
        str | None, Option(metavar="SOURCE", help="For peft: the folder or hub name of the model that was adapted.")
    ] = None,
) -> None:
    """Write a run's weights for another program."""
    files = reported(ssmjax.export, run, format=format, out=out, checkpoint=checkpoint, dtype=dtype, base=base)
    print(*files, sep="\n")
