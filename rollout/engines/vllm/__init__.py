"""An engine on vLLM, with a tap that reads hidden states from the pass that generates."""
