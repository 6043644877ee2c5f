"""An engine on transformers, with continuous batching and a KV cache that lasts between turns."""
