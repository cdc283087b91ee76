"""One real SGLang engine on a CPU, against transformers."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from pointrft.config import EngineSettings, RunConfig
from pointrft.distributed.context import init_distributed
from pointrft.model.files import PretrainedModelFiles
from pointrft.recipe import build
from pointrft.rollout.factory import start_engine
from pointrft.rollout.interface import DecodeStats, EngineLimits, Request
from pointrft.rollout.sglang.engine import SglangEngine
from pointrft.rollout.sglang.launch import build_environment, build_options
from pointrft.train.run import train
from pointrft.utils.errors import PointRftError
from tests.oracle import Oracle
from tests.sglang_support import (
    CPU_SEARCH_PATH,
    FINAL_NORM,
    imitate_release,
    measure_gaps,
    read_model_buckets,
    rename_final_norm,
    render_edge_case_prompts,
    use_cpu_engine,
)
from tests.support import build_child_environment

pytestmark = pytest.mark.sglang
LIMITS = EngineLimits(torch.float32, 8192, max_num_batched_tokens=2048, max_model_len=512, max_num_seqs=32)
TEMPERATURE, MAX_TOKENS = 3, (40, 1, 5)


@pytest.mark.parametrize("model_fixture", ["tied_model", pytest.param("qwen3_model", marks=pytest.mark.soak)])
def test_an_exported_model_on_edge_case_prompts(model_fixture, run_settings, tmp_path, monkeypatch, request):
    use_cpu_engine(monkeypatch)
    changes = {"model.path": str(request.getfixturevalue(model_fixture)), "data.max_response_tokens": 48}
    train(build(RunConfig, run_settings | changes))
    model_files = PretrainedModelFiles.open(run_settings["output"] / "model")
    renderer, distributed = model_files.load_renderer(), init_distributed()
    prompts = render_edge_case_prompts(renderer, tmp_path)
    oracle = Oracle(model_files.path, renderer.banned_token_ids)

    def assert_matches_transformers(engine):
        groups = engine.generate([Request(prompt, MAX_TOKENS) for prompt in prompts], TEMPERATURE)
        assert max(measure_gaps(oracle, prompts, groups, TEMPERATURE)) < 1e-4
        assert engine.cached_prompt_tokens == sum(len(MAX_TOKENS) * (len(p.token_ids) - 1) for p in prompts)
        responses = [response.token_ids for group in groups for response in group]
        assert not {token_id for response in responses for token_id in response} & set(
            renderer.banned_token_ids
        )
        step_counts = [len(response) - 1 for response in responses]
        assert engine.decode_stats == DecodeStats(max(step_counts), sum(step_counts), sum(step_counts))

    settings = EngineSettings(engine="sglang")
    with closing(start_engine(settings, model_files, renderer, LIMITS, distributed, 0, tmp_path)) as engine:
        # A run releases its engine before the first load, and the audit must still see a skipped tensor.
        imitate_release(SglangEngine.release_memory)(engine)
        with pytest.raises(
            PointRftError, match=f"(?s){FINAL_NORM} was not sent.*{FINAL_NORM} was never written"
        ):
            engine.update_weights(rename_final_norm(read_model_buckets(model_files, LIMITS.dtype, "cpu")))
        with pytest.raises(PointRftError, match="was refused"):
            engine.call_engine("end_weight_update")
        engine.update_weights(read_model_buckets(model_files, LIMITS.dtype, "cpu"))
        assert_matches_transformers(engine)
        # SGLang also loads the export by itself.
        engine.worker.call("check_weights", action="reset_tensors")
        engine.call_engine("update_weights_from_disk", model_path=str(model_files.path), load_format="auto")
        assert_matches_transformers(engine)
        engine.close()


def test_sglang_knows_the_gpu_options(tmp_path):
    limits = LIMITS._replace(dtype=torch.bfloat16)
    options = build_options(tmp_path, EngineSettings(draft_tokens=4), limits, torch.device("cuda", 3), seed=0)
    code = (
        "import sys, msgspec; from sglang.srt.server_args import ServerArgs; "
        "unknown = set(sys.argv[1:]) - {field.name for field in msgspec.structs.fields(ServerArgs)}; "
        "assert not unknown, unknown"
    )
    environment = build_child_environment(
        PYTHONPATH=CPU_SEARCH_PATH, SGLANG_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1"
    )
    subprocess.run([sys.executable, "-c", code, *options], env=environment, check=True)


def test_the_memory_saver_finds_the_cuda_runtime():
    site_packages = Path(torch.__file__).parents[1]
    library = next(site_packages.glob(f"torch_memory_saver_hook_mode_preload_cu{torch.version.cuda[:2]}*"))
    dependencies = subprocess.check_output(["ldd", library], env=build_environment(on_gpu=True), text=True)
    assert "not found" not in next(line for line in dependencies.splitlines() if "libcudart" in line)
