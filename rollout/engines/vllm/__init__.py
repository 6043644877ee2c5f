"""## vLLM

Install the extra `vllm`. Prefix caching, compilation, CUDA graphs and async scheduling stay on, and the
prefill budget is the one that vLLM's `LLM()` takes for the GPU. Speculative decoding and pipeline parallelism
are refused, so a model must fit on one node. doomcut logs the size of the KV cache, and warns if a full cache
makes vLLM preempt requests. Under `model.dtype=auto`, a float32 checkpoint runs in 16 bits on a GPU.

The *tap* reads activations from the pass that generates, through the hidden-state output that vLLM has for
EAGLE-3. It does not synchronise the device.

- It needs vLLM 0.35, and a model with that output. Llama, Qwen2 and Qwen3 are tested; Gemma 3 lacks it. A
  checkpoint's vision tower is not loaded.
- Its layers are fixed at start-up: those of `probes.layers` and of the cascade. With `gate.mode=off` there is
  no tap.
- At start-up, a state from decoding must equal the same state from a prompt. The lowest tapped layer must
  also match transformers on the CPU, unless the layers up to it hold over 2.5 billion parameters, the
  checkpoint is quantised, or `engine.options` changes which weights are loaded.
"""
