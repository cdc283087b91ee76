"""The dense models of the Qwen3-VL family."""
