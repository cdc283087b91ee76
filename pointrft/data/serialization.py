"""An Example as a row that the readers turn back into the same prompt and label."""

from .adapters.common import IMAGE_PLACEHOLDER
from .records import Example
from .tables import Row


def serialize_example(example: Example) -> Row:
    """The caller adds `image`, whose paths depend on the output directory, and any `response`."""
    turns = [
        {
            "role": message.role,
            "content": "".join(
                part if isinstance(part, str) else IMAGE_PLACEHOLDER for part in message.content
            ),
        }
        for message in example.messages
    ]
    row: Row = {"question": example.question}
    if example.is_conversation:
        row["messages"] = turns
    elif turns:
        row["question"] = turns[-1]["content"]
        if len(turns) > 1:
            row["system"] = turns[0]["content"]
    if example.answer or example.label is not None:
        row["answer"] = list(example.answers) if example.other_answers else example.answer or example.label
    if example.choices:
        row["choices"] = list(example.choices)
    return row
