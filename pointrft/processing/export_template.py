"""A chat template that applies a PromptStyle by itself, so that any server reproduces our prompts."""

import re
from string import Template

from .style import PromptStyle

_BEGIN, _END = "{#- pointrft: begin -#}", "{#- pointrft: end #}"
_PREAMBLE = re.compile(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", re.DOTALL)
_ADD_SYSTEM = Template("""
{%- if messages[0]['role'] != 'system' -%}
    {%- set messages = [{'role': 'system', 'content': $system}] + messages -%}
{%- endif -%}
""")
# A caller that appends the instruction itself does not get it twice.
_ADD_INSTRUCTION = Template("""
{%- set pointrft = namespace(index=-1, text='') -%}
{%- for index in range(messages | length) if messages[index]['role'] == 'user' -%}
    {%- set pointrft.index = index -%}
{%- endfor -%}
{%- if pointrft.index >= 0 -%}
    {%- set pointrft_content = messages[pointrft.index]['content'] -%}
    {%- if pointrft_content is string -%}
        {%- set pointrft.text = pointrft_content -%}
        {%- set pointrft_content = pointrft_content ~ ' ' ~ $instruction -%}
    {%- else -%}
        {%- set pointrft.text = pointrft_content | map(attribute='text', default='') | join -%}
        {%- set pointrft_content = pointrft_content + [{'type': 'text', 'text': ' ' ~ $instruction}] -%}
    {%- endif -%}
    {%- if not pointrft.text.endswith($instruction) -%}
        {%- set messages = messages[:pointrft.index] + [{'role': 'user', 'content': pointrft_content}]
            + messages[pointrft.index + 1:] -%}
    {%- endif -%}
{%- endif -%}
""")


def build_export_template(template: str, style: PromptStyle) -> str:
    """Prefixes `template` with Jinja code that adds the style's system message and instruction."""
    preamble = ""
    if style.system:
        preamble += _ADD_SYSTEM.substitute(system=_quote_text(style.system))
    if style.instruction:
        preamble += _ADD_INSTRUCTION.substitute(instruction=_quote_text(style.instruction))
    return (f"{_BEGIN}{preamble}{_END}" if preamble else "") + strip_export_preamble(template)


def strip_export_preamble(template: str) -> str:
    """The model's own template, without what `build_export_template` added."""
    return _PREAMBLE.sub("", template)


def _quote_text(text: str) -> str:
    """A Jinja string literal, which has Python's escapes. Without `#`, it cannot contain `_END`."""
    return ascii(text).replace("#", r"\x23")
