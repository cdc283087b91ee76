"""SGLang as an inference engine. Only the worker process imports the `sglang` package."""
