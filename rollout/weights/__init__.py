"""## Updating weights

```python
with Collector("job.yaml") as collector:
    collector.update_weights(model.state_dict())
    [group] = collector.groups(["slime block"], size=2)
    print(group.episodes[0].policy_version)
```

`update_weights` takes one of:

- A model or its state dict, which is sent through a folder in `TMPDIR`. Gather sharded tensors first.
- A checkpoint folder of safetensors files. Leave them in place until the next update.
- A PEFT model or its saved folder. Only the LoRA adapter is sent, and it is added to the starting model.

Names and shapes are checked first, and must be those of the transformers model. So checkpoints that
transformers converts on loading, as for some mixtures of experts, are refused. Qwen3.5 may come with or
without its vision tower. A quantised checkpoint takes adapters only. If vLLM quantises on loading
(`engine.options.quantization`), it takes whole weights too, but rounds small changes away.

An update expires the cascade's guarantee. The cascade goes on aborting, and `recall/estimated` shows the
share of successes that it now keeps. To check that updates arrive, watch
[`sampler/logprob_gap`](metrics.md#weights).

With vLLM, `engine.weight_transfer` sends a model or state dict from GPU to GPU. `nccl` needs a separate GPU
for the sending process and for each worker. `ipc` needs the workers on the sending process's GPU; the
trainer's other ranks take no part. The sending process needs vLLM, and a worker that restarts ends the
collection until the weights are sent again.

## LoRA adapters

An adapter is computed beside the frozen weights, as in the trainer, because merging it in bfloat16 would
round small changes away. It survives sleep and restarts. With vLLM, **set `engine.lora_rank` to its rank**;
the TRL plugin does so for you. Otherwise the first adapter restarts vLLM, as does one of a higher rank, or
the first that changes `lm_head`. vLLM is slower with adapters enabled.

- Supported: `use_rslora`, `rank_pattern` and `alpha_pattern`. vLLM takes ranks up to 512.
- `modules_to_save` and `bias` make each update read the starting checkpoint again, and are refused on a
  quantised model.
- Refused: DoRA, LoRA on embeddings, and initialisations that change the frozen weights, such as PiSSA. Merge
  these, and send the whole model.
- Refused: any change to the embeddings or `lm_head` if the model ties them, since PEFT may change one alone.
  Start from a checkpoint with `tie_word_embeddings=false`.
- Refused: layers that vLLM cannot adapt, as in a vision tower. Leave them out of `target_modules`.
"""

from .files import ADAPTER_CONFIG, INDEX, Adapter, Shapes, WeightFiles, read_shapes, read_weights

__all__ = ["ADAPTER_CONFIG", "INDEX", "Adapter", "Shapes", "WeightFiles", "read_shapes", "read_weights"]
