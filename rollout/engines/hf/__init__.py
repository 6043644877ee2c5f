"""## transformers

This engine runs on a CPU, CUDA or MPS. It batches continuously, keeps each episode's KV cache between turns,
shares prompt prefixes, and takes activations from the pass that generates. Its cache has `workers.slots`
rows, each as long as the longest episode.

It runs decoder models that use transformers' attention interface; Llama, Qwen2, Qwen3 and Mistral are tested.
At start-up it refuses a model whose cached and plain passes differ. On CUDA it turns off cuDNN's attention
for its process, because cuDNN plans again for each shape.
"""
