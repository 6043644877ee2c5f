"""Every metric that doomcut logs, for the manual. A part in capitals is a placeholder."""

KEYS: dict[str, dict[str, str]] = {
    "The verdict": {
        "verdict/speedup_estimated, verdict/speedup_estimated_low, verdict/speedup_estimated_high": (
            "How many times sooner the gate's aborts and its choice of groups get a gradient of the same "
            "quality, by the clock, over the last 256 steps. **Above 1, they are paying.** It is None for "
            "the first four steps."
        ),
        "verdict/baseline_gain_estimated": (
            "A further factor, by which the gate's forecast baseline lowers the variance. It needs no aborts."
        ),
        "verdict/seconds_saved_estimated, verdict/gpu_hours_saved_estimated": (
            "The time that the run's prompts would have taken without the gate, less the time that they "
            "took with it, and that times the GPUs (or workers, on a CPU)."
        ),
        "verdict/tokens_saved_estimated": "The tokens that aborts and passed-over groups did not generate.",
        "verdict/groups_passed_over": "The groups to which `wants` said no.",
        "verdict/variance_added_estimated": (
            "The share that those two decisions add to the gradient's variance, over the last 256 steps."
        ),
        "verdict/recall_estimated, verdict/recall_bound": (
            "The run's recall, and the lower bound that the guarantee keeps above the target."
        ),
        "verdict/aborts_paused": "1 while the gate aborts nothing because aborts were not paying, or else 0.",
    },
    "Episodes": {
        "episodes/total": "Episodes that have ended, for any reason. (G)",
        "episodes/succeeded": "Episodes that succeeded, including audits. (G)",
        "episodes/aborted": "Flagged episodes that were stopped. (G)",
        "episodes/audited": "Flagged episodes that ran to their end. (G)",
        "episodes/retried": "Episodes that needed more than one attempt.",
        "episodes/close_failed": "Episodes whose environment failed to close.",
        "stop/REASON": "Episodes by [stop reason](records.md#stopreason).",
        "stop/error": (
            "Episodes that ended in an error. In a `Gate`: sessions finished with no reward and no abort. (G)"
        ),
        "aborts/round_N": "Aborts after the Nth model call.",
        "groups/wanted, groups/passed_over": (
            "In a `Gate`: the groups to which `wants` said yes and no. Both are 0 where it cannot say no. (G)"
        ),
        "groups/passed_over_tokens_estimated": (
            "In a `Gate`: the tokens that those it passed over would have generated. The keys under `saved/` "
            "leave these out. (G)"
        ),
        "success/rate_estimated, reward/mean_estimated": (
            "The success rate and mean reward that there would be if nothing were aborted or passed over. "
            "Over one small step, they lean toward the tasks that always run. (G)"
        ),
        "success/rate_estimated_low, success/rate_estimated_high": (
            "The interval for the mean chance of success on the tasks that were run. It allows for the luck "
            "of each episode and of the audits. If each episode has a task of its own, it holds for new "
            "tasks too; if tasks repeat, it is too narrow for that. (G)"
        ),
        "turns/ok, turns/rejected": (
            "Replies whose action the environment carried out, and those whose action it refused."
        ),
        "turns/malformed, turns/cut_off": (
            "Replies without exactly one action, and those that reached `limits.reply_tokens`."
        ),
        "turns/paused": "Pauses inside replies, under `gate.every_tokens`.",
        "tokens/generated": "Tokens that the policy generated. (G)",
        "tokens/prefilled": "Prompt tokens that were computed, leaving out those found in a cache.",
        "tokens/malformed": "Tokens generated for malformed replies.",
    },
    "Savings and recall": {
        "recall/estimated": (
            "The share of would-be successes that were kept, among the episodes that started. It counts "
            "[partial credit](gate.md#partial-credit). (G)"
        ),
        "recall/estimated_low, recall/estimated_high": "Its interval. (G)",
        "saved/tokens_estimated, saved/tokens_estimated_low, saved/tokens_estimated_high": (
            "Generated tokens that aborts avoided. (G)"
        ),
        "saved/fraction_estimated": (
            "Those tokens, as a share of what a run without aborts would generate. (G)"
        ),
        "saved/fraction_estimated_low, saved/fraction_estimated_high": "Its interval.",
        "saved/net_fraction_estimated, saved/net_fraction_estimated_low, saved/net_fraction_estimated_high": (
            "That share, less the cost of any observer or judge."
        ),
        "saved/gpu_seconds_estimated, saved/gpu_seconds_estimated_low, saved/gpu_seconds_estimated_high": (
            "The GPU time of the avoided turns, less that of any observer or judge. On a CPU, worker-seconds."
        ),
        "saved/money_estimated, saved/money_estimated_low, saved/money_estimated_high": (
            "The net saving at the `price` in the config."
        ),
        "audits/succeeded, audits/tokens_after_flag": (
            "The successes among audits, and the tokens that audits generated after their flag. In shadow "
            "mode, these are the exact cost and gain of aborting at every flag. (G)"
        ),
        "observer/tokens, observer/gpu_seconds": (
            "The work of the [observer](engines.md#the-observer) or the judge, a second model that reads "
            "the episode. The time is the wall time of its passes, which overstates it on a busy GPU."
        ),
    },
    "The gate": {
        "gate/decisions, gate/unanswered": (
            "Model calls that the scorer was asked about, and those for which it gave no score. (G)"
        ),
        "gate/latency_p50_seconds, gate/latency_p90_seconds, gate/latency_p99_seconds": (
            "Percentiles of the time from the end of a step to the gate's verdict."
        ),
        "gate/guarantee_expired": "1 once a cascade is used with other weights than it was calibrated for.",
    },
    "A gate in your loop or trainer": {
        "gate/threshold": (
            "The priority above which the latest batch's episodes are flagged. An episode's priority rises "
            "with its chance of failure and with the tokens that an abort would save. (G)"
        ),
        "gate/audit_probability": (
            "The least chance that a flagged episode of the latest batch has of running to its end. (G)"
        ),
        "gate/aborts_allowed": (
            "The most aborts that the latest batch may make; 0 before the first fit, and None if there is "
            "no limit. (G)"
        ),
        "gate/probe_layer": (
            "The layer whose hidden state the latest batch's scorer reads, or None if it reads none. It is 0 "
            "for an `activation` that was given without a layer's number. (G)"
        ),
        "gate/fits": "How often the scorer has been fitted. (G)",
        "recall/bound": (
            "The lower bound on the recall that the `anytime` guarantee keeps above the target. (G)"
        ),
        "episodes/lost": "Sessions that were never finished. `episodes/total` leaves them out. (G)",
        "episodes/counted_in_characters": (
            "Episodes that gave no token counts. For these, the other keys count characters as tokens. (G)"
        ),
        "episodes/unseen_tasks": "Episodes of tasks that a frozen gate was not fitted on. (G)",
    },
    "Gain in variance times tokens": {
        "payoff/net_gain_estimated": (
            "1 / (token ratio x variance ratio). It is what the whole gate gains. It and the ratios cover "
            "about the last 1,000 episodes, and assume that every token adds the same noise to the "
            "gradient. (G)"
        ),
        "payoff/abort_gain_estimated": (
            "The part of the net gain that aborts earn, which is 1 without them. (G)"
        ),
        "payoff/choice_gain_estimated": "The part that passing over groups earns, which is 1 without it. (G)",
        "payoff/baseline_gain_estimated": (
            "The rest of the net gain, which shadow mode has too: what the forecast baseline earns, less the "
            "noise of skipped turns. The net gain is the product of the three. (G)"
        ),
        "payoff/token_ratio_estimated": (
            "Generated tokens, divided by those that there would be without the gate. (G)"
        ),
        "payoff/learner_token_ratio_estimated": (
            "Generated tokens that have a nonzero advantage, divided by all that there would be without "
            "the gate. (G)"
        ),
        "payoff/variance_ratio_estimated": (
            "The gradient's variance, divided by that of plain RLOO without the gate. (G)"
        ),
        "payoff/variance_added_estimated": (
            "The share that aborts and skipped turns add to the variance, under the same baseline. (G)"
        ),
        "payoff/tokens_saved_estimated": (
            "In a trainer: what the last batch added to `total/saved_tokens_estimated`."
        ),
        "payoff/gate_seconds": (
            "In a trainer: the gate's time for the last batch. Refits run elsewhere, and count only if they "
            "are waited for."
        ),
    },
    "A whole training run": {
        "total/episodes, total/succeeded, total/aborted, total/tokens_generated, total/fits": (
            "Counts over the whole run, including what came before a resume."
        ),
        "total/groups_passed_over": "The groups whose place went to another task.",
        "total/recall_estimated, total/recall_bound": (
            "The run's recall, and the lower bound that the guarantee keeps above the target."
        ),
        "total/saved_tokens_estimated, total/saved_tokens_estimated_low, total/saved_tokens_estimated_high": (
            "Generated tokens that the run's aborts avoided. The estimate is 0 until the first audit."
        ),
        "total/saved_fraction_estimated": (
            "Those tokens, as a share of what a run without aborts would generate."
        ),
        "total/saved_gpu_seconds_estimated, total/saved_money_estimated": (
            "What they would have cost. After a checkpoint of format version 1, these two start again from 0."
        ),
    },
    "Weights": {
        "weights/version, weights/update_seconds": (
            "The number of weight updates so far, and how long the last one took."
        ),
        "weights/staleness": "In a trainer: the updates made since the batch's oldest episode.",
        "sampler/logprob_gap": (
            "The mean absolute difference between the sampler's and the trainer's log-probabilities, in "
            "nats a token. It is near 0 if updates arrive. Above 0.05, a rule of thumb not measured on a "
            "GPU, there is a warning, repeated whenever the gap doubles. Stale episodes and dropout widen "
            "it too. With `top_p`, `top_k` or `sampling.constrain`, a gap is expected and brings no "
            "warning. TRL and verl log it; in your own trainer, call `TrainingCollector.compare_logprobs` "
            "before the update."
        ),
        "sampler/logprob_gap_max": "The largest such difference for one token.",
    },
    "Execution tax": {
        "tax/execution": (
            'Wasted model calls divided by productive ones, after "Agent Execution Tax" by Fireworks AI '
            "and Notte. A call is *wasted* if its reply is malformed or cut off. The calls of aborted "
            "episodes count too. None if no call was productive."
        ),
        "calls/total, calls/productive, calls/per_episode": (
            "Model calls, those that were not wasted, and the mean for an episode. A reply that paused "
            "counts once."
        ),
        "calls/latency_p50_seconds": "The median time of a call, including waiting, to within 1%.",
        "tax/retry_rate": "r: wasted calls divided by all calls.",
        "tax/retries_in_10_steps, tax/retry_chance_in_10_steps": (
            "For a task of 10 steps: the expected retries, 10r / (1 - r), and the chance of any, 1 - (1 - "
            "r)^10."
        ),
        "tax/tokens, tax/tokens_fraction": (
            "The whole prompt and reply of each wasted call, as an API would bill them, and their share of "
            "all such tokens."
        ),
        "tax/computed_tokens, tax/computed_tokens_fraction": (
            "The same, without prompt tokens that came from a cache."
        ),
        "tax/seconds, tax/seconds_fraction": (
            "The time of wasted calls, and its share. Calls overlap, so it can exceed the wall time."
        ),
        "tax/gpu_seconds_estimated, tax/money_estimated": "What the tokens of wasted calls cost.",
        "tax/cascade_estimated": (
            "The success rate of episodes without a wasted call, less that of episodes with one. It is "
            "only a correlation, as long episodes have more chances to slip. It has nothing to do with a "
            "calibrated cascade."
        ),
        "tax/adjusted_accuracy_estimated": (
            "Reliability-adjusted accuracy: the success rate times (1 - `tax/execution`), and at least 0."
        ),
    },
    "Time and cost": {
        "time/wall_seconds, time/gpu_seconds": (
            "The time during which any episode was running, without start-up, and that times the GPUs in "
            "use (or workers, on a CPU)."
        ),
        "throughput/episodes_per_second, throughput/tokens_per_second": (
            "Episodes and generated tokens, divided by that wall time."
        ),
        "slots/active": "Episodes that are running now.",
        "slots/busy_fraction": "The share of the slots' time spent in episodes, while tasks remained.",
        "cost/money": "The cost so far, at `price.gpu_hour` or else `price.million_tokens`.",
        "cost/tokens_per_success, cost/gpu_seconds_per_success, cost/money_per_success": (
            "All that was generated or spent, divided by the successes."
        ),
    },
    "Calibration in `doomcut run`": {
        "calibration/recall_target": "The recall that the cascade was calibrated for.",
        "calibration/successes_needed": "How many more successes calibration needed; 0 if it had enough.",
        "heldout/episodes, heldout/tasks": (
            "The size of the test set: episodes that were run without aborts, and held out from fitting "
            "and calibration."
        ),
        "heldout/recall, heldout/recall_low, heldout/recall_high": (
            "The cascade's recall when it is replayed on the test set."
        ),
        "heldout/saved_fraction, heldout/saved_total_fraction": (
            "The share of generated tokens that it saves there, and the share of generated and prefilled "
            "tokens."
        ),
        "heldout/RULE/recall, heldout/RULE/recall_low, heldout/RULE/recall_high, "
        "heldout/RULE/saved_fraction, heldout/RULE/saved_total_fraction": (
            "The same for each scorer that was tried, and for the simple stops `token_cap`, `turn_cap`, "
            "`repeated_action` and `error_count`."
        ),
        "plots/NAME": "The report's plots, as images in the W&B run's summary.",
    },
    "The proxy": {
        "proxy/requests": "Requests for the upstream server.",
        "proxy/ungated, proxy/repeats": (
            "Requests that belonged to no open episode, and those that added no turn."
        ),
        "proxy/open_episodes": "Episodes that have not ended.",
        "proxy/upstream_errors": "Calls to the upstream that failed, or had a status of 500 or more.",
        "proxy/gate_errors, proxy/disk_errors": "Failures of the gate, and failed writes.",
        "proxy/transcripts_dropped": (
            "Transcripts that were lost because the disk failed and the 64 MiB buffer was full."
        ),
    },
    "TRL, verl and verifiers": {
        "rewards/NAME/mean, rewards/NAME/std": (
            "TRL's own keys for each reward function, with no prefix. doomcut replaces them, `reward` and "
            "`reward_std` by estimates for a batch without aborts."
        ),
        "doomcut/validation/errors": "verl: validation episodes that failed, and were left out.",
        "doomcut/flagged, doomcut/aborted, doomcut/audited": (
            "verifiers, for each episode: 1 if it was flagged, aborted or audited, and otherwise 0."
        ),
        "doomcut/success_estimated": (
            "verifiers, for each episode: its success, weighted for audits. The mean is the success rate "
            "that there would be without aborts."
        ),
    },
}
"""By section, then by a key or a few joined by ", ". (G) marks those that `Gate.metrics()` has."""
