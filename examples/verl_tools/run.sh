#!/bin/sh
# GRPO (`grpo`) or PPO (`gae`) in verl's own tool loop, on one GPU. It has never run on a GPU.
# Only the last line of settings is doomcut's. Further arguments go to verl.
set -eu
ESTIMATOR=${1:?grpo or gae}
shift
MODEL=Qwen/Qwen2.5-0.5B-Instruct
TASK=$(cd "$(dirname "$0")" && pwd)/pages.py

[ -e train.parquet ] || python "$TASK"

python -m verl.trainer.main_ppo \
    algorithm.adv_estimator="$ESTIMATOR" \
    data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=24 \
    data.max_prompt_length=512 data.max_response_length=1024 \
    actor_rollout_ref.model.path=$MODEL critic.model.path=$MODEL \
    actor_rollout_ref.actor.ppo_mini_batch_size=24 actor_rollout_ref.actor.use_dynamic_bsz=true \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent \
    actor_rollout_ref.rollout.multi_turn.function_tool_path="'$TASK'" \
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=8 \
    reward.custom_reward_function.path="'$TASK'" \
    trainer.nnodes=1 trainer.n_gpus_per_node=1 trainer.save_freq=20 trainer.test_freq=20 \
    trainer.project_name=doomcut trainer.experiment_name="pages-$ESTIMATOR" \
    +trainer.v1.doomcut.recall=0.9 +trainer.v1.doomcut.guarantee=expected \
    "$@"
