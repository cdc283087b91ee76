import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointrft.config import CONFIG_CLASSES, RftConfig, RunConfig
from pointrft.recipe import (
    build,
    format_toml,
    iter_setting_fields,
    read_arguments,
    read_recipe,
    select_stage_values,
)
from pointrft.utils.errors import PointRftError
from tests.settings_tables import SETTINGS_PAGE, regenerate_tables
from tests.support import ROOT, build_child_environment, run_module

REQUIRED_ARGUMENTS = ["output=out", "model.path=model", "data.train=rows.jsonl"]


def parse_arguments(config_class, *arguments):
    return build(config_class, read_arguments([*REQUIRED_ARGUMENTS, *arguments]))


def test_defaults_are_the_papers():
    sft, rft = parse_arguments(RunConfig), parse_arguments(RftConfig)
    assert (sft.train.lr, sft.train.batch_size, sft.train.steps) == (5e-5, 512, 500)
    assert (rft.train.lr, rft.train.batch_size, rft.train.steps, rft.rollout.samples) == (1e-6, 56, 100, 5)


def test_arguments_override_a_recipe_saved_on_windows(tmp_path):
    (recipe := tmp_path / "a=b.toml").write_bytes(
        b'\xef\xbb\xbf[train]\r\nlr = 0.1\r\nsteps = 3\r\n[data]\r\nval = "v"\r\n'
    )
    overrides = ["train.lr=1e-3", "output=1e3", "data.val=none"]
    config = build(RunConfig, read_arguments([str(recipe), *REQUIRED_ARGUMENTS, *overrides]))
    assert (config.train.lr, config.train.steps, str(config.output)) == (1e-3, 3, "1e3")
    assert not config.data.val


def test_none_unsets_a_list_and_is_never_an_instruction():
    config = parse_arguments(RftConfig, "reward.custom=none", "prompt.syntax=none", "prompt.instruction=none")
    assert (config.reward.custom, config.prompt.syntax, config.prompt.instruction) == ((), "none", "")


def test_the_later_of_steps_and_epochs_applies():
    assert parse_arguments(RunConfig, "train.steps=3", "train.epochs=2").train.epochs == 2
    assert parse_arguments(RunConfig, "train.epochs=2", "train.steps=3").train.epochs is None


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", "unknown key train.stpes; did you mean train.steps?"),
        ("lr=3", "did you mean train.lr?"),
        ("train.lr=fast", "train.lr=fast: Input should be a valid number"),
        ("train.lr=nan", "train.lr=nan"),
        ("train.steps=0", "train.steps=0"),
        ("rollout.samples=1", "rollout.samples=1: Input should be greater than or equal to 2"),
        ("grpo.updates=57", "grpo.updates is above train.batch_size"),
        ("train.stop_accuracy=0", "train.stop_accuracy needs data.val"),
        ("train.val_at_start=true", "train.val_at_start needs data.val"),
        ("stage=sft", "the settings have stage=sft, but the command is rft"),
        ("recipe.toml", "a recipe must come first"),
    ],
)
def test_an_invalid_setting_is_named(argument, message):
    with pytest.raises(PointRftError, match=re.escape(message)):
        parse_arguments(RftConfig, argument)


def test_a_stage_prefix_overrides_the_shared_value_in_that_stage():
    values = {"sft.train.lr": 2, "train.lr": 1, "rft.seed": 3, "grpo.clip": 4}
    assert select_stage_values(values, RunConfig) == {"train.lr": 2}
    assert select_stage_values(values, RftConfig) == {"train.lr": 1, "seed": 3, "grpo.clip": 4}


@given(st.text(st.characters(codec="utf-8")), st.floats(1e-300, 1e300))
def test_a_saved_config_reads_back_equal(tmp_path_factory, instruction, lr):
    config = parse_arguments(
        RftConfig, f"prompt.instruction={instruction}\x7f", f"train.lr={lr}", "reward.custom=a:b,2*c:d"
    )
    (file := tmp_path_factory.getbasetemp() / "config.toml").write_text(format_toml(config), encoding="utf-8")
    assert build(RftConfig, read_recipe(file)) == config


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/[rs]ft-*.toml")), ids=lambda path: path.stem)
def test_a_recipe_is_valid_for_its_stage(recipe):
    stage = recipe.name[:3]
    assert build(CONFIG_CLASSES[stage], read_recipe(recipe)).stage == stage


def test_the_command_line_names_missing_settings_without_a_traceback():
    output = run_module("pointrft", "sft", "output=out", succeeds=False)
    assert "model.path is required" in output and "data.train is required" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(("user_value", "expected"), [(None, "1"), ("3", "3")])
def test_commands_set_the_thread_count_before_any_heavy_import(user_value, expected):
    code = """
import atexit, os, sys
from pointrft.commands.cli import main
heavy_modules = {"torch", "numpy", "transformers", "openai"}
atexit.register(lambda: print(os.environ["OMP_NUM_THREADS"], *heavy_modules & set(sys.modules)))
main()
"""
    environment = {
        name: value for name, value in build_child_environment(OMP_NUM_THREADS=user_value).items() if value
    }
    output = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True, env=environment)
    assert output.splitlines()[-1] == expected


def test_every_setting_has_a_description():
    assert [key for key, field in iter_setting_fields(RftConfig) if not field.description] == []


def test_the_settings_page_matches_the_fields():
    page = SETTINGS_PAGE.read_text()
    assert page == regenerate_tables(page), "run `python -m tests.settings_tables`"
    documented_keys = re.findall(r"^\| `([\w.]+)`", page, re.MULTILINE)
    assert sorted(documented_keys) == sorted(key for key, _ in iter_setting_fields(RftConfig))
