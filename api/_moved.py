"""The import paths of the first release. Each gives the very module that took its place."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVES = {
    # (the old package, the new one): the modules, each as `name` or as `old:new`
    ("calibration", "calibration.methods"): "certified expected online paper",
    ("envs", "envs.adapters"): "agentgym gym_suite user_code user_suite",
    ("rollout", "rollout.agent"): "async_env auditor:judge chat draws:tasks episode warm_start",
    ("rollout", "rollout.config"): "config_files:files policy",
    ("rollout", "rollout.gating"): "gate scorer:predictor tabulate:dataset",
    ("rollout", "rollout.metrics"): "latencies tax tracking",
    ("rollout", "rollout.runtime"): "batching_gate:shared_gate cluster crew:recovery dispatcher folders "
    "fleet:worker_pool garbage:process link:transport placement plan worker",
    ("rollout", "rollout.storage"): "records store:runs",
    ("rollout", "rollout.weights"): "weight_sources:sources weight_transfer:transfer weight_updater:updater",
    ("rollout.engines", "rollout.engines.hf"): "attention constraints packed_linear runner sampler scheduler "
    "transformers_engine:engine",
    ("rollout.engines", "rollout.engines.vllm"): "vllm_engine:engine vllm_tap:tap",
    ("rollout.trainers", "rollout.gating"): "accounts online_scorer:predictor refit:refitting",
    ("scripts", "rollout.storage"): "labelled",
    ("scripts", "scripts.commands"): "analysis auditing:judging collecting comparison evaluating pipeline "
    "progress scoring:comparison tables",
    ("scripts", "scripts.report"): "advice findings plots scorecard spending",
}
MOVED = {
    f"doomcut.{old}.{name.partition(':')[0]}": f"doomcut.{new}.{name.rpartition(':')[2]}"
    for (old, new), names in _MOVES.items()
    for name in names.split()
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
