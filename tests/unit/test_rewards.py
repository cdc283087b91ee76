"""Built-in rewards, and reward files in our form and in those of EasyR1, verl and TRL."""

import re
import sys
import textwrap
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from bench.chat_server import build_completion, run_chat_server
from pointrft.config.reward import RewardSettings
from pointrft.data.records import Example
from pointrft.grounding.frames import Point
from pointrft.grounding.syntax import Tag
from pointrft.scoring import reward_calls
from pointrft.scoring.responses import SampledResponse
from pointrft.scoring.reward_sources import compute_reward_fingerprint
from pointrft.scoring.rewards import average_metrics, load_rewards
from pointrft.utils.errors import PointRftError

COLUMNS = {"data_source": "geometry", "extra_info": {"bonus": 2}, "level": 3}
EXAMPLE = Example("rows.jsonl, line 4", ("a.png",), "How many?", "7", columns=COLUMNS)


def create_response(text):
    return SampledResponse("", text, (), True, text, 3, token_ids=(5, 6, 7))


RESPONSES = [create_response("7"), create_response("8")]


@pytest.fixture
def load_source(tmp_path, monkeypatch):
    """Loads `score` from a file that is named like a standard module, as EasyR1's example is."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(reward_calls, "_FIRST_RETRY_DELAY_SECONDS", 0)

    def load(source, suffix="", prefix="", **settings):
        (file := tmp_path / "math.py").write_text(textwrap.dedent(source))
        settings = RewardSettings(format=0, accuracy=0, custom=[f"{prefix}{file}:score{suffix}"], **settings)
        rewards = stack.enter_context(closing(load_rewards(settings, 100, max_steps=10)))
        rewards.check_examples([EXAMPLE])
        return rewards

    with ExitStack() as stack:
        yield load


def compute_totals(rewards, responses=RESPONSES):
    return [row["reward"] for row in rewards.compute_rewards(responses, [EXAMPLE] * len(responses), step=4)]


@pytest.mark.parametrize(
    ("answer", "points", "tokens", "expected"),
    [
        ("2010", [(1, 1), (6, 6)], 16, [1, 1, 1, 0]),
        ("2011", [(1, 1), (9, 9)], 20, [1, 0, 0.25, -0.5]),
        (None, [], 24, [1, 0, 0, -1]),
    ],
)
def test_built_in_rewards(answer, points, tokens, expected):
    rewards = load_rewards(RewardSettings(accuracy=2, grounding=1, overlong=1, overlong_tokens=8), 24)
    example = replace(EXAMPLE, answer="2010", regions=((0, 0, 2, 2), (5, 5, 7, 7)))
    response = SampledResponse("", answer, (Tag(tuple(Point(*xy) for xy in points), ""),), True, "", tokens)
    names = ("reward/format", "reward/accuracy", "reward/grounding", "reward/overlong")
    assert rewards.compute_rewards([response], [example]) == [
        {"reward": sum(expected) + expected[1], **dict(zip(names, expected, strict=True))}
    ]


def test_data_that_a_built_in_reward_cannot_score_is_refused():
    with pytest.raises(PointRftError, match="needs rows with `regions`"):
        load_rewards(RewardSettings(grounding=1), 8).check_examples([EXAMPLE])
    with pytest.raises(PointRftError, match=r"line 4: .*reward.accuracy=0"):
        load_rewards(RewardSettings(), 8).check_examples([replace(EXAMPLE, answer="", label=[1, 2])])


SOURCES = {
    "own": "def score(response, row): return {'hit': response.answer == row.answer, 'none': 0}",
    "own async": "async def score(x, row): return dict.fromkeys(('overall', 'hit'), x.text == '7')",
    "easyr1 batch": """
        def score(reward_inputs, format_weight=0.1):
            assert isinstance(reward_inputs, list) and reward_inputs[0]["response_length"] == 3
            hits = [item["response"] == item["ground_truth"] for item in reward_inputs]
            return [{"overall": float(hit), "hit": hit} for hit in hits]
    """,
    "easyr1 declared": """
        REWARD_TYPE = "sequential"
        def score(x): return dict.fromkeys(("overall", "hit"), x["response"] == x["ground_truth"])
    """,
    "easyr1 annotated": """
        from typing import Any, Dict
        def score(x: Dict[str, Any]):
            return dict.fromkeys(("overall", "hit"), x["response"] == x["ground_truth"])
    """,
    "easyr1 texts": """
        def score(predicts, ground_truths):
            return [dict.fromkeys(("overall", "hit"), a == b) for a, b in zip(predicts, ground_truths)]
    """,
    "easyr1 text": """
        def score(predict_str, ground_truth): return dict.fromkeys(("overall", "hit"), predict_str == "7")
    """,
    "verl keywords": """
        def score(data_source, solution_str, ground_truth, extra_info=None):
            assert (data_source, extra_info) == ("geometry", {"bonus": 2})
            return {"score": solution_str == ground_truth, "hit": solution_str == "7", "pred": solution_str}
    """,
    "verl batch": """
        def score(data_sources, solution_strs, ground_truths, extra_infos):
            return [dict.fromkeys(("score", "hit"), a == b) for a, b in zip(solution_strs, ground_truths)]
    """,
    "verl scorer": """
        def score(predict_str, ground_truth): return dict.fromkeys(("score", "hit"), predict_str == "7")
    """,
    "trl columns": """
        import numpy
        async def score(prompts, completions, solution, level, trainer_state, log_extra, **kwargs):
            assert prompts[0] == [{"role": "user", "content": "How many?"}] and level == [3, 3]
            assert kwargs["completion_ids"][1] == [5, 6, 7]
            assert (trainer_state.global_step, trainer_state.max_steps) == (3, 10)
            hits = [completion[0]["content"] == label for completion, label in zip(completions, solution)]
            log_extra("hit", hits)
            return numpy.array(hits)
    """,
}


@pytest.mark.parametrize("form", SOURCES)
def test_each_signature_gives_weighted_totals_and_named_parts(load_source, form):
    trainer = form.split()[0]
    rewards = load_source(SOURCES[form], "" if trainer == "own" else f"@{trainer}", prefix="0.5*")
    rows = rewards.compute_rewards(RESPONSES, [EXAMPLE] * 2, step=4)
    columns = ("reward", "reward/math:score", "reward/math:score/hit")
    assert [[row[name] for name in columns] for row in rows] == [[0.5, 1, 1], [0, 0, 0]]
    assert hasattr(sys.modules["math"], "sqrt")


@pytest.mark.filterwarnings("ignore")
def test_trls_own_rewards_run_unchanged():
    pytest.importorskip("trl")
    names = ["trl.rewards:think_format_reward", "trl.rewards:accuracy_reward"]
    rewards = load_rewards(RewardSettings(format=0, accuracy=0, custom=[f"{name}@trl" for name in names]), 9)
    example = replace(EXAMPLE, answer=r"\frac{1}{2}")
    rewards.check_examples([example])
    responses = list(map(create_response, (r"<think>a</think> \boxed{0.5}", r"\boxed{0.6}")))
    rows = rewards.compute_rewards(responses, [example] * 2)
    assert [[row[f"reward/{name}"] for name in names] for row in rows] == [[1, 1], [0, 0]]


def test_a_trl_function_may_skip_a_row_and_gets_strings_for_plain_text_rows(load_source):
    rewards = load_source(
        "def score(completions, **_): return [c == '7' or None for c in completions]", "@trl"
    )
    rewards.check_examples([replace(EXAMPLE, images=())])
    rows = rewards.compute_rewards(RESPONSES, [EXAMPLE] * 2)
    assert [row["reward"] for row in rows] == [1, 0] and average_metrics(rows)["reward/math:score"] == 1


def test_a_structured_label_reaches_the_function(load_source):
    rewards = load_source("def score(solution_str, ground_truth): return ground_truth['box'][1]", "@verl")
    example = replace(EXAMPLE, answer="", label={"box": [1, 9]})
    assert rewards.compute_rewards(RESPONSES[:1], [example])[0]["reward"] == 9


def test_keyword_arguments_are_passed_and_unknown_ones_refused(load_source):
    source = "def score(reward_inputs, scale, mode): return [{'overall': scale * (mode == 'a')}] * 2"
    assert compute_totals(load_source(source, "@easyr1", custom_kwargs="scale=0.5,mode=a")) == [0.5, 0.5]
    with pytest.raises(PointRftError, match="no custom reward has a parameter named 'scael'"):
        load_source(source, "@easyr1", custom_kwargs="scale=1,mode=a,scael=2")
    with pytest.raises(PointRftError, match="api_key looks like a secret") as error:
        load_source(source, "@easyr1", custom_kwargs="scale=1,api_key=abc123")
    assert "abc123" not in str(error.value)


@pytest.mark.parametrize(
    ("parameters", "suffix", "message"),
    [
        ("response", "", r"takes \(response\), and is called with \(response, row\)"),
        ("reward_inputs, format_weight=0.1", "", "end the entry with @easyr1"),
        ("data_source, solution_str, ground_truth", "", "end the entry with @verl"),
        ("response, ground_truth", "", "end the entry with @easyr1"),
        ("prompts, completions, **kwargs", "@verl", "end the entry with @trl"),
        ("reward_inputs, max_response_length", "@easyr1", "max_response_length.*reward.custom_kwargs"),
        ("completions, no_such_column", "@trl", "no_such_column"),
    ],
)
def test_a_wrong_signature_is_reported_without_a_call(load_source, parameters, suffix, message):
    with pytest.raises(PointRftError, match=f"wrong signature.*{message}"):
        load_source(f"def score({parameters}): raise SystemExit", suffix)


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        ("def score(response, row): return None", "", "returned None"),
        ("def score(response, row): return float('nan')", "", "returned nan"),
        ("def score(response, row): return {'a': 1, 'b': None}", "", "returned {"),
        ("def score(response, row): return row.columns['x']", "", r"raised KeyError\('x'\) \(attempts: 3\)"),
        ("def score(reward_inputs): return [{'accuracy': 1}] * 2", "@easyr1", "returned .*'overall'"),
        ("def score(completions): return [1]", "@trl", r"returned \[1\], and not a list of 2 scores"),
    ],
)
def test_an_invalid_result_names_the_reward_and_the_row(load_source, source, suffix, message):
    with pytest.raises(PointRftError, match=f"line 4: the reward 'math:score' {message}"):
        compute_totals(load_source(source, suffix))


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [("import no_such_module", "", "no_such_module"), ("", "", "no such function"), ("", "@ray", "is not")],
)
def test_an_entry_that_cannot_be_loaded_is_named(load_source, source, suffix, message):
    with pytest.raises(PointRftError, match=f"math.*{message}"):
        load_source(source, suffix)


@pytest.mark.parametrize(
    ("definition", "hang"),
    [("def", "time.sleep(30)"), ("async def", "await asyncio.sleep(30)")],
)
def test_a_call_that_hangs_times_out_and_is_retried(load_source, definition, hang):
    source = f"""
        import asyncio, collections, time
        attempts = collections.Counter()
        {definition} score(response, row):
            attempts[response.text] += 1
            try:
                if attempts[response.text] == 1:
                    {hang}
            except Exception:
                return -1
            return int(response.text)
    """
    # The first call of a synchronous function is on this thread, and the others on worker threads.
    responses = list(map(create_response, "1234"))
    assert compute_totals(load_source(source, timeout=0.3), responses) == [1, 2, 3, 4]
    with pytest.raises(PointRftError, match=re.escape("exceeded reward.timeout (0.1 s")):
        compute_totals(load_source(source, timeout=0.1, retries=0))


def test_a_fast_function_runs_in_order_on_the_calling_thread(load_source):
    source = """
        import itertools, threading
        counter = itertools.count()
        def score(response, row): return next(counter) * (threading.current_thread().name == "MainThread")
    """
    assert compute_totals(load_source(source), RESPONSES * 20) == list(range(40))


def test_a_slow_function_that_sets_a_signal_handler_is_not_scored_on_a_thread(load_source):
    source = """
        import signal, time
        def score(response, row):
            time.sleep(0.12)
            try:
                signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
            except Exception:
                return 0
            return 1
    """
    assert compute_totals(load_source(source), RESPONSES * 2) == [1] * 4


SYNC_JUDGE = """
    import http.client, json, urllib.parse
    def score(response, row, url):
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
        connection.request("POST", "/v1/chat/completions", json.dumps({"text": response.text}))
        reply = json.load(connection.getresponse())
        connection.close()
        return float(reply["choices"][0]["message"]["content"])
"""
ASYNC_JUDGE = """
    import asyncio, json, urllib.parse
    async def score(response, row, url):
        address, body = urllib.parse.urlsplit(url), json.dumps({"text": response.text})
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"POST / HTTP/1.1\\r\\nconnection: close\\r\\ncontent-length: {len(body)}\\r\\n\\r\\n"
        writer.write((head + body).encode())
        reply = json.loads((await reader.read()).partition(b"\\r\\n\\r\\n")[2])
        writer.close()
        return float(reply["choices"][0]["message"]["content"])
"""


@pytest.mark.parametrize("source", [SYNC_JUDGE, ASYNC_JUDGE], ids=["sync", "async"])
def test_280_calls_to_a_slow_judge_take_under_three_seconds(load_source, source):
    def respond(request):
        time.sleep(0.25)
        return build_completion(request.body["text"])

    responses = [create_response(str(index)) for index in range(280)]
    with run_chat_server(respond) as url:
        rewards, start = load_source(source, custom_kwargs=[f"url={url}"]), time.perf_counter()
        totals = compute_totals(rewards, responses)
        seconds = time.perf_counter() - start
    print(f"{seconds:.2f} s")
    assert totals == list(range(280)) and seconds < 3


def test_the_fingerprint_covers_the_file_and_its_local_imports(tmp_path):
    files = {"reward.py": "import re\nfrom graders.text import score", "graders/text.py": "", "unused.py": ""}
    (tmp_path / "graders").mkdir()
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    entries = [f"{tmp_path / 'reward.py'}:score"]
    fingerprints = [compute_reward_fingerprint(entries)]
    for name, source in files.items():
        (tmp_path / name).write_text(f"{source}\nchanged = True")
        fingerprints.append(compute_reward_fingerprint(entries))
    assert len(set(fingerprints[:3])) == 3 and fingerprints[3] == fingerprints[2]
    assert compute_reward_fingerprint([]) == "" != compute_reward_fingerprint(["tests.rewards:seeded"])
