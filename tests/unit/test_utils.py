"""File, logging and device helpers that every command uses."""

import json
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointrft.distributed import cuda
from pointrft.utils import filesystem
from pointrft.utils.errors import PointRftError, raise_if_changed
from pointrft.utils.json_files import append_jsonl, read_jsonl, truncate_partial_line
from pointrft.utils.logging import configure_logging, log_to_file, print_table


@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=3)), max_size=4), st.data())
def test_a_file_cut_at_any_byte_keeps_its_complete_rows(tmp_path_factory, rows, data):
    lines = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows]
    size = data.draw(st.integers(0, len(b"".join(lines))))
    expected = [row for index, row in enumerate(rows) if len(b"".join(lines[: index + 1])) - 1 <= size]
    (file := tmp_path_factory.getbasetemp() / "cut.jsonl").write_bytes(b"".join(lines)[:size])
    assert read_jsonl(file) == expected
    truncate_partial_line(file)
    append_jsonl(file, [{"next": 1}], durable=False)
    assert read_jsonl(file) == [*expected, {"next": 1}]


def test_a_kill_while_replacing_a_directory_keeps_the_old_one(tmp_path):
    (tmp_path / ".best.replaced").mkdir()
    (tmp_path / ".best.replaced" / "weights").touch()
    filesystem.get_staging_path(tmp_path / "best").mkdir()
    filesystem.recover_staged_paths(tmp_path)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "best", tmp_path / "best" / "weights"]


def test_changed_added_and_removed_values_are_listed():
    with pytest.raises(PointRftError) as raised:
        raise_if_changed("run", {"a": 1, "b": 2, "fingerprint": "x"}, {"a": 1, "c": 3, "fingerprint": "y"})
    assert str(raised.value).split("\n  ") == [
        "run: 3 problems",
        "b was 2, and is now None",
        "fingerprint changed",
        "c was None, and is now 3",
    ]


def test_other_ranks_print_only_warnings_and_escape_sequences_are_replaced(tmp_path, monkeypatch, capsys):
    configure_logging()
    configure_logging()
    logger = logging.getLogger("pointrft.example")
    with log_to_file(tmp_path / "log"):
        logger.info("first \x1b[2J")
    monkeypatch.setenv("RANK", "1")
    logger.info("second")
    logger.warning("third")
    assert capsys.readouterr().err == "first \ufffd[2J\nrank 1: warning: third\n"
    assert (tmp_path / "log").read_text().endswith(" INFO first \ufffd[2J\n")


def test_a_table_keeps_brackets_and_long_cells(capsys):
    print_table(["name", "value"], [["[bold]" + "x" * 200, 1]])
    assert capsys.readouterr().out.splitlines()[1].split() == ["[bold]" + "x" * 200, "1"]


@pytest.fixture
def add_pci_device(tmp_path, monkeypatch):
    """On a machine whose CUDA driver is too old."""

    def init_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    def add_device(vendor, device_class):
        (directory := tmp_path / f"{vendor}-{device_class}").mkdir()
        (directory / "vendor").write_text(f"{vendor}\n")
        (directory / "class").write_text(f"{device_class}\n")

    monkeypatch.setattr(cuda, "_PCI_DEVICES_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init_cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return add_device


@pytest.mark.parametrize(("cuda_version", "cause"), [("13.0", "driver .* too old"), (None, "without CUDA")])
def test_nvidia_gpus_without_working_cuda_are_refused(add_pci_device, monkeypatch, cuda_version, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    add_pci_device("0x8086", "0x030000")
    add_pci_device("0x10de", "0x060400")
    cuda.check_cuda_works()
    add_pci_device("0x10de", "0x030200")
    with pytest.raises(PointRftError, match=rf"NVIDIA GPUs \(1\).*{cause}"):
        cuda.check_cuda_works()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cuda.check_cuda_works()
