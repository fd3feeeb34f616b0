"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

from ssmjax.errors import UserError
from ssmjax.settings.validation import Typed

Run = Annotated[str, Argument(metavar="RUN", help="A run folder.")]
RunOrRecipe = Annotated[str, Argument(metavar="RUN|RECIPE", help="A run folder, a recipe's name or its file.")]
Data = Annotated[
    list[str] | None,
    Option("--data", metavar="PATH", help="A file, folder or glob of text, JSONL, CSV or tokens. Repeatable."),
]
ValidationData = Annotated[
    list[str] | None, Option("--val-data", metavar="PATH", help="Held-out data, in place of a share of --data.")
]
Tokenizer = Annotated[
    str | None, Option(metavar="NAME", help="byte, ascii, char, bpe:N, ids:N, a tokenizer.json or a hub name.")
]
Steps = Annotated[int | None, Option(metavar="N", help="Steps of each stage that runs.")]
Budget = Annotated[str | None, Option(metavar="TIME", help="Set the steps to end after this long, such as 10m.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Windows in a batch.")]
SequenceLength = Annotated[int | None, Option(metavar="N", help="Tokens in a window.")]
Precision = Annotated[str | None, Option(metavar="auto|fp32|bf16", help="Precision of matrix products.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting that `info` lists. Repeatable.")
]
Device = Annotated[str | None, Option(metavar="PRESET", help="auto, cpu, rx7600, rocm, a100, cuda or tpu.")]
Host = Annotated[str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, set SSMJAX_TOKEN.")]
Port = Annotated[int, Option(metavar="N", help="The port; 0 takes any free one.")]
Checkpoint = Annotated[str, Option(metavar="NAME", help="latest, best, or a folder in the run's snapshots.")]
Recipe = Annotated[str, Argument(help="A name from `ssmjax recipes`, or a Python file.")]
Stages = Annotated[list[str] | None, Option(metavar="NAME", help="Run only this stage. Repeatable.")]
InitFrom = Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights.")]
Teacher = Annotated[str | None, Option(metavar="RUN", help="For distill: the transformer to learn from.")]
Swap = Annotated[
    str | None, Option(metavar="MIXER:COUNT", help="For distill: the new mixer, and its number of blocks or all.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Seed of the weights and the batches.")]
StopAfter = Annotated[str | None, Option(metavar="TIME", help="Save and stop after this long, such as 35m.")]
Profile = Annotated[bool, Option("--profile", help="Trace a few steps of each stage, for the dashboard.")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Split the batch to fit a device of this size, such as 8GB.")
]
MaxTokens = Annotated[
    int | None, Option(metavar="N", help="The most tokens to generate. Default: the model's own, or 200; 1024 in chat.")
]
Temperature = Annotated[
    float | None, Option(metavar="T", help="0 always takes the likeliest token. Default: the model's own, or 0.8.")
]
TopK = Annotated[int | None, Option(metavar="K", help="Choose among the K likeliest tokens.")]
TopP = Annotated[float | None, Option(metavar="P", help="Choose among the likeliest that add up to P.")]
MinP = Annotated[
    float | None, Option(metavar="P", help="Choose among those at least P times as likely as the likeliest.")
]
RepetitionPenalty = Annotated[
    float | None, Option(metavar="R", help="Above 1, makes the tokens of the text so far less likely.")
]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")]
SampleSeed = Annotated[int | None, Option(metavar="N", help="Makes the sample repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def gather(assignments: list[str] | None, flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """`--set` pairs and the flags that were given, as dotted keys."""
    changes = {key: value for key, value in (flags or {}).items() if value is not None}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write it as --set {assignment}=VALUE.")
        changes[key.strip()] = Typed(value)
    return changes
