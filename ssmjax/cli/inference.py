"""`eval`, `decide`, `sample`, `info` and `recipes`."""

import sys
from typing import Annotated, Any

import typer
from typer import Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import reported
from ssmjax.errors import UserError

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    run: options.Run,
    data: options.Data = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="needle, or the benchmark in --data: lambada, hellaswag, piqa, arc or winogrande.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", help="Score only the benchmark's first N questions, or N needles of each length."),
    ] = None,
    lengths: Annotated[
        str | None, Option(metavar="A,B", help="For --task needle: the texts' lengths, in tokens.")
    ] = None,
    seq_len: options.SequenceLength = None,
    rare_in: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="For the recall slice: count bigrams in this text, not the training text."),
    ] = None,
    checkpoint: options.Checkpoint = "latest",
    precision: options.Precision = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Score a run on its validation split, on all of --data, or on a standard benchmark."""
    settings = options.gather(assignments)
    reported(ssmjax.use_device, device, on_demand=True)
    result = reported(
        ssmjax.evaluate,
        run,
        data=data or (),
        task=task,
        limit=limit,
        lengths=_lengths(lengths),
        seq_len=seq_len,
        rare_in=rare_in or (),
        checkpoint=checkpoint,
        precision=precision,
        settings=settings,
    )
    if as_json:
        printing.print_json(result)
    elif task == "needle":
        _print_needles(result)
    elif task:
        printing.print_task(result)
    else:
        printing.print_evaluation(result)
        _explain_missing_slice(result["terms"])


def _lengths(given: str | None) -> list[int]:
    try:
        return [] if given is None else [int(it) for it in given.split(",")]
    except ValueError:
        raise UserError(f"--lengths is {given!r}. Give whole numbers with commas between, such as 500,1000.") from None


def _print_needles(result: dict[str, Any]) -> None:
    print(f"Found {result['accuracy']:.0%} of {result['questions']:,} needles. Depth 10% is near the text's start.\n")
    depths = next(iter(result["lengths"].values()))["depths"]
    rows = [("tokens", "found", *(f"depth {float(it):.0%}" for it in depths))]
    for length, own in result["lengths"].items():
        rows.append((f"{int(length):,}", *(f"{it['accuracy']:.0%}" for it in (own, *own["depths"].values()))))
    printing.print_table(rows, ">" * len(rows[0]))


def _explain_missing_slice(terms: dict[str, Any]) -> None:
    if "next_token" in terms and "recall_share" not in terms:
        print("\nNo recall slice: this run has no counts of its training text. Give a like text with --rare-in.")
    elif "recall_share" in terms and "recall_slice" not in terms:
        print("\nNo recall slice: no rare bigram comes twice in a window. Try more text, or a longer --seq-len.")


@commands.command()
def decide(
    run: options.Run,
    data: Annotated[list[str], Option(metavar="FILE", help="JSONL of a context, choices and perhaps an answer.")],
    checkpoint: options.Checkpoint = "latest",
    precision: options.Precision = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
) -> None:
    """Choose among each row's continuations. With answers, the last line scores those choices."""
    settings = options.gather(assignments)
    reported(ssmjax.use_device, device, on_demand=True)
    result = reported(ssmjax.decide, run, data=data, checkpoint=checkpoint, precision=precision, settings=settings)
    for line in filter(None, [*result["rows"], result["summary"]]):
        printing.print_json(line)


def _sampling(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options that say how to draw tokens, as far as the user gave them."""
    names = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop", "seed")
    return {name: arguments[name] for name in names if arguments[name] is not None}


@commands.command()
def sample(
    run: options.Run,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    stop: options.Stop = None,
    seed: options.SampleSeed = None,
    draft: Annotated[
        bool, Option("--draft", help="For a DLM: decode with its adapter's drafts, and report what they gain.")
    ] = False,
    checkpoint: options.Checkpoint = "latest",
    precision: options.Precision = None,
    device: options.Device = None,
) -> None:
    """Print a prompt and its continuation."""
    reported(ssmjax.use_device, device, on_demand=True)
    trained = reported(ssmjax.load, run, checkpoint=checkpoint, precision=precision)
    sampling = _sampling(locals())
    if draft:
        drafted = trained.draft(prompt, **sampling)
        printing.print_text(prompt + drafted.text)
        if drafted.drafts:
            _, drafts, accepted, with_drafts, without = drafted
            print(
                f"Accepted {accepted:,} of {drafts:,} drafts ({accepted / drafts:.0%}). "
                f"{with_drafts:,.0f} tokens/s, against {without:,.0f} without drafts ({with_drafts / without:.2f}x).",
                file=sys.stderr,
            )
        return
    pieces = trained.stream(prompt, **sampling)
    printing.print_text(prompt + next(pieces, ""), end="")  # a prompt that is refused is not printed
    for piece in pieces:
        printing.print_text(piece, end="")
    print()


@commands.command()
def chat(
    run: options.Run,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Print the reply to this message, and end.")] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="Instructions that come before the conversation.")
    ] = None,
    tools: Annotated[str | None, Option(metavar="FILE", help="A JSON list of tools to offer the model.")] = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    stop: options.Stop = None,
    seed: options.SampleSeed = None,
    checkpoint: options.Checkpoint = "latest",
    precision: options.Precision = None,
    device: options.Device = None,
) -> None:
    """Talk to a model that has a chat format: an imported one, or one that `train chat` has taught."""
    from ssmjax.cli.chat import converse, read_tools  # it imports NumPy, which --help does not need

    reported(ssmjax.use_device, device, on_demand=True)
    trained = reported(ssmjax.load, run, checkpoint=checkpoint, precision=precision)
    sampling = _sampling(locals())
    opening = [] if system is None else [{"role": "system", "content": system}]
    converse(trained, opening, prompt, sampling, tools and read_tools(tools))


@commands.command()
def info(
    source: options.RunOrRecipe,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Show the parts, parameter counts and settings of a run or a recipe."""
    description = reported(ssmjax.describe, source, settings=options.gather(assignments))
    (printing.print_json if as_json else printing.print_description)(description)


@commands.command()
def recipes() -> None:
    """List the built-in recipes."""
    printing.print_table(list(ssmjax.list_recipes().items()), "<<")
