"""`python -m tests.settings_tables` rewrites the tables of docs/settings.md from the config's fields."""

import re
from pathlib import Path

from pointrft.config import RftConfig, RunConfig
from pointrft.recipe import iter_setting_defaults, iter_setting_fields

SETTINGS_PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
# A table follows a comment that names its sections or top-level keys, as in `<!-- settings: seed lora -->`.
_TABLE = re.compile(r"(<!-- settings: ([\w ]+) -->\n\n)(?:\|.*\n)*")


def format_default(value):
    if value is None or value == ():
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:g}".replace("e-0", "e-")
    return f"`{value}`"


def format_table(sections):
    sft_defaults = dict(iter_setting_defaults(RunConfig))
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in iter_setting_fields(RftConfig):
        if key.partition(".")[0] in sections:
            defaults = dict.fromkeys(
                map(format_default, (sft_defaults.get(key, field.default), field.default))
            )
            default = "required" if field.is_required() else ", ".join(defaults)
            stage_note = "" if key in sft_defaults else " (RFT)"
            description = (field.description or "").removesuffix(".").replace("|", r"\|")
            lines.append(f"| `{key}`{stage_note} | {default} | {description} |")
    return "".join(f"{line}\n" for line in lines)


def regenerate_tables(page):
    return _TABLE.sub(lambda match: match[1] + format_table(match[2].split()), page)


if __name__ == "__main__":
    SETTINGS_PAGE.write_text(regenerate_tables(SETTINGS_PAGE.read_text()))
