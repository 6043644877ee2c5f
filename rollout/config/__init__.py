"""A config describes a job for the collector: the model, the environment, the workers and the gate."""

from .cluster import RayConfig, WorkersConfig
from .gating import CalibrationConfig, GateConfig, ProbesConfig, TrainingConfig
from .generation import EngineConfig, LimitsConfig, ModelConfig, SamplingConfig, WarmStartConfig
from .job import Config
from .tracking import PriceConfig, WandbConfig

__all__ = [
    "CalibrationConfig",
    "Config",
    "EngineConfig",
    "GateConfig",
    "LimitsConfig",
    "ModelConfig",
    "PriceConfig",
    "ProbesConfig",
    "RayConfig",
    "SamplingConfig",
    "TrainingConfig",
    "WandbConfig",
    "WarmStartConfig",
    "WorkersConfig",
]
