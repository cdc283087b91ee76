"""Options that several commands take."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pointrft.utils.errors import PointRftError

Model = Annotated[str, typer.Option(help="A model directory or hub id.")]
Dtype = Annotated[Literal["auto", "bfloat16", "float32"], typer.Option(help="auto is bfloat16 on a GPU.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Images = Annotated[Path | None, typer.Option(help="The image directory, if it is not the layout's default.")]
Columns = Annotated[
    list[str] | None, typer.Option(metavar="OURS=YOURS", help="Maps a column, as in answer=extra_info.label.")
]
Prompt = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="Overrides a prompt.* setting of the model, as in instruction=none."
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="Selects the rows of a subset.")]
Tokens = Annotated[int, typer.Option(min=1)]


def _parse_pairs(option: str, arguments: list[str] | None, keys: tuple[str, ...]) -> dict[str, str]:
    values = {}
    for pair in arguments or []:
        key, equals, values[key] = pair.partition("=")
        if not equals or key not in keys:
            raise PointRftError(f"{option} {pair}: write KEY=VALUE, where KEY is one of {', '.join(keys)}")
    return values


def parse_column_mapping(arguments: list[str] | None) -> dict[str, str]:
    from pointrft.data.adapters.common import NATIVE_COLUMNS

    return _parse_pairs("--column", arguments, NATIVE_COLUMNS)


def parse_prompt_overrides(arguments: list[str] | None) -> dict[str, object]:
    from pointrft.processing.style import PromptStyle

    return dict(_parse_pairs("--prompt", arguments, tuple(PromptStyle.model_fields)))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
