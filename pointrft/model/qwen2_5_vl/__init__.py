"""The Qwen2.5-VL model family."""
