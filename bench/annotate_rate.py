"""Measures the request rate of `pointrft annotate` against the ideal, and its memory over a long run.

python -m bench.annotate_rate [--rows N] [--concurrency N] [--latency SECONDS] [--size WIDTH HEIGHT]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from pointrft.grounding.frames import Size
from pointrft.synthetic import charts

from .chat_server import HttpRequest, HttpResponse, build_completion, run_chat_server

_TRACE = build_completion(
    "<point>the red bar</point><point_result>1</point_result> It shows 3.\n"
    "<point>the blue bar</point><point_result>1</point_result> It shows 4.\n<answer>7</answer>"
)
_POINT = build_completion(' <point x="12.3" y="45.6" alt="bar">bar</point>')
_REQUESTS_PER_ROW = 3


def measure_annotate_rate(rows: int, concurrency: int, latency: float, size: Size) -> dict[str, float]:
    """Measures from 10% to 90% of the requests, which excludes the start-up and the tail."""
    sample_indices = [round(rows * _REQUESTS_PER_ROW * fraction) for fraction in (0.1, 0.9)]
    request_counter, samples = itertools.count(1), list[tuple[float, ...]]()

    def respond(request: HttpRequest) -> HttpResponse:
        if next(request_counter) in sample_indices:
            cpu = sum(client.cpu_times()[:2])
            samples.append((request.time, cpu, time.process_time(), client.memory_info().rss / 2**20))
        time.sleep(latency)
        return _TRACE if request.body["model"] == "reasoner" else _POINT

    with tempfile.TemporaryDirectory() as name, run_chat_server(respond) as url:
        directory = Path(name)
        charts.draw_chart(next(charts.generate_distinct_charts(0))).resize(size).save(directory / "chart.png")
        lines = (json.dumps({"image": "chart.png", "question": f"{n}?", "answer": "7"}) for n in range(rows))
        (directory / "rows.jsonl").write_text("\n".join(lines))
        command = [sys.executable, "-m", "pointrft", "annotate", str(directory / "rows.jsonl")]
        command += [f"--output={directory / 'out.jsonl'}", f"--concurrency={concurrency}"]
        for role in ("reasoner", "pointer"):
            command += [f"--{role}-url={url}", f"--{role}-model={role}"]
        client = psutil.Popen(command, stdout=subprocess.DEVNULL)
        if client.wait():
            raise RuntimeError("pointrft annotate failed")
        kept = json.loads((directory / "out.stats.json").read_text())["total"]["kept"]
    seconds, client_cpu, server_cpu, growth = (last - first for first, last in zip(*samples, strict=True))
    requests = sample_indices[1] - sample_indices[0]
    return {
        "kept": kept,
        "requests_per_second": requests / seconds,
        "fraction_of_ideal": requests / seconds * latency / concurrency,
        "client_cpu_ms_per_request": 1000 * client_cpu / requests,
        "server_cpu_ms_per_request": 1000 * server_cpu / requests,
        "memory_mib": samples[-1][-1],
        "memory_growth_mib": growth,
        "load_average": os.getloadavg()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--latency", type=float, default=0.1)
    parser.add_argument("--size", type=int, nargs=2, default=charts.SIZE)
    arguments = parser.parse_args()
    print(
        json.dumps(
            measure_annotate_rate(
                arguments.rows, arguments.concurrency, arguments.latency, Size(*arguments.size)
            ),
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
