"""Benchmarks beside peers, and the GPU check. See docs/performance.md."""
