"""The flags of `replicasim plan` that pin a plan's choices, and those that vary a script's."""

from collections.abc import Sequence
from typing import Any

import click

from replicasim._cli.flags import stacked
from replicasim._cost.prices import KERNELS

_DTYPES = click.Choice(["bf16", "fp16", "fp32"])
# For each choice: the type of one value, its name in the help, and the help.
PINS: dict[str, tuple[Any, str, str]] = {
    "tp": (click.INT, "N", "Tensor parallel size."),
    "cp": (click.INT, "N", "Context parallel size."),
    "pp": (click.INT, "N", "Pipeline stages."),
    "dp": (click.INT, "N", "Data parallel size."),
    "ep": (click.INT, "N", "Expert parallel size."),
    "virtual_stages": (click.INT, "N", "Chunks of layers on each stage.  [default: 1 to 10]"),
    "micro_batch": (click.INT, "N", "Sequences in one pass on one device."),
    "zero": (click.INT, "N", "The stage of ZeRO, from 0 to 3."),
    "recompute": (click.STRING, "HOW", "none, selective or full."),
    "attention": (click.STRING, "KIND", "flash or plain.  [default: flash]"),
    "dtype": (_DTYPES, "DTYPE", "bf16, fp16 or fp32.  [default: bf16]"),
    "reduce_dtype": (_DTYPES, "DTYPE", "That of summed gradients.  [default: fp32, or fp16]"),
    "kernels": (
        click.Choice(KERNELS),
        "KIND",
        "eager, fused or compiled.  [default: fused; for a script, eager or its plan's]",
    ),
    "capacity_factor": (click.FLOAT, "X", "An expert's room, in even shares.  [default: 1]"),
}
SWITCHES = {
    "sequence_parallel": "Split the sequence between blocks.  [default: try both]",
    "fused_loss": "Take the loss with no float32 copy of the logits.  [default: no]",
}


class _Values(click.ParamType):  # type: ignore[type-arg]
    """One value, or several with commas between them."""

    name = "values"

    def __init__(self, each: Any) -> None:
        self._each = each

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        words = value.replace(",", " ").split() or [value]
        return [self._each.convert(word.lower(), param, ctx) for word in words]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


pin_flags = stacked(
    *(
        click.option(flag_of(name), type=_Values(kind), metavar=f"{word},...", help=text)
        for name, (kind, word, text) in PINS.items()
    ),
    *(
        click.option(f"{flag_of(name)}/{flag_of('no_' + name)}", default=None, help=text)
        for name, text in SWITCHES.items()
    ),
)


def varied(given: Sequence[str]) -> dict[str, list[str] | list[bool]]:
    """The values of each `--vary`. A flag that takes none is left out, and then given."""
    found: dict[str, list[str] | list[bool]] = {}
    for text in given:
        name, takes_value, listed = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in listed.split(",") if value.strip()]
        if not name.strip("-") or (takes_value and not values):
            raise click.BadParameter(f"{text!r} is not NAME=a,b,c or NAME.", param_hint="--vary")
        if name in found:
            raise click.BadParameter(f"{name!r} is varied twice.", param_hint="--vary")
        found[name] = list(dict.fromkeys(values)) or [False, True]
    return found


def script_words(choices: dict[str, str | bool]) -> list[str]:
    words = []
    for name, value in choices.items():
        flag = name if name.startswith("-") else f"--{name}"
        words += [flag] * value if isinstance(value, bool) else [flag, value]
    return words
