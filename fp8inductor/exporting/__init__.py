"""Write a model as an FP8 checkpoint for vLLM, SGLang and transformers."""
