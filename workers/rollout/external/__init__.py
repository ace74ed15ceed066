"""vLLM and SGLang. Each runs in processes of its own, on the devices of the workers that share it."""
