"""The vLLM engine, and its tap on the hidden states."""
