"""Vision-language models on packed tokens, and their Hugging Face directories."""
