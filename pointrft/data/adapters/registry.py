"""Recognizes a published data set's layout by a row's columns."""

from pointrft.data.tables import RawRecord

from . import benchmarks, charxiv, point_cot, superclevr
from .common import DatasetAdapter

# The first entry whose columns the row has is used. None is our own layout, which may have any other column.
_ADAPTERS: dict[str, DatasetAdapter | None] = {
    "image question answer": None,
    "image question response": None,
    "imgname query": benchmarks.parse_chartqa_row,
    "image query label human_or_machine": benchmarks.parse_chartqa_hub_row,
    "question_string": benchmarks.parse_plotqa_row,
    "ques_type table": benchmarks.parse_tabmwp_row,
    "ques_type query_image": benchmarks.parse_iconqa_hub_row,
    "figure_id query": charxiv.parse_reasoning_row,
    "figure_id qids": charxiv.parse_descriptive_row,
    "image reasoning_q": charxiv.parse_reasoning_hub_row,
    "image_path question ground_truth": superclevr.parse_counting_row,
    "steps_text": point_cot.parse_point_cot_row,
}
_ADAPTERS_BY_COLUMNS = {frozenset(columns.split()): adapter for columns, adapter in _ADAPTERS.items()}


def detect_published_adapter(record: RawRecord) -> DatasetAdapter | None:
    keys = record.value.keys() if isinstance(record.value, dict) else frozenset[str]()
    adapter = next((adapter for columns, adapter in _ADAPTERS_BY_COLUMNS.items() if keys >= columns), None)
    # SuperCLEVR's column names are common in users' own rows.
    if adapter is superclevr.parse_counting_row and "clevr" not in str(record.value["image_path"]).lower():
        return None
    return adapter
