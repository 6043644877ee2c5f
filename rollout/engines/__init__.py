"""An *engine* generates the policy's replies on a worker: token ids, log-probabilities and *activations*, the
hidden states that a probe reads to predict failure. doomcut has one for vLLM and one for transformers, and
you can [write your own](#writing-an-engine). A cascade calibrated on one built-in engine is valid on the
other, though they draw different tokens from the same seed.

Both need a chat template, and a tokenizer from the `tokenizers` library. **Neither has run on a GPU**: what
this page says of CUDA graphs and memory comes from vLLM's source. [`doomcut doctor`](doctor.md) checks a job
on your machines.
"""

from .base import Capabilities, Engine, Generation, ManagedEngine, Request

__all__ = ["Capabilities", "Engine", "Generation", "ManagedEngine", "Request"]
