#!/bin/sh
# GRPO (`grpo`) or PPO (`gae`) on Qwen2.5-7B, on one node of eight GPUs. It has never run on a GPU.
# Further arguments go to verl.
set -eu
ESTIMATOR=${1:?grpo or gae}
shift
MODEL=Qwen/Qwen2.5-7B-Instruct

for split in train test; do
    [ -e "$split.parquet" ] || doomcut prepare tasks textcraft-qwen2.5-7b "env.split=$split" --out "$split.parquet"
done

python -m verl.trainer.main_ppo \
    +doomcut=textcraft-qwen2.5-7b \
    algorithm.adv_estimator="$ESTIMATOR" \
    data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=128 \
    data.max_prompt_length=1024 data.max_response_length=7168 \
    actor_rollout_ref.model.path=$MODEL critic.model.path=$MODEL \
    actor_rollout_ref.actor.ppo_mini_batch_size=128 actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.use_dynamic_bsz=true actor_rollout_ref.actor.ppo_max_token_len_per_gpu=16384 \
    critic.ppo_max_token_len_per_gpu=16384 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 actor_rollout_ref.rollout.gpu_memory_utilization=0.5 \
    actor_rollout_ref.rollout.max_num_seqs=128 \
    trainer.nnodes=1 trainer.n_gpus_per_node=8 trainer.save_freq=20 trainer.test_freq=20 \
    trainer.project_name=doomcut trainer.experiment_name="textcraft-$ESTIMATOR" "$@"
