"""Every tuned constant of the search. A latency ratio is a candidate's int8 latency over that of the search's input."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PolicyConfig:
    """What to train next. `python -m benchmarks.search` replays the selection rule on recorded runs."""

    stage_weights: tuple[float, ...] = (0.2, 0.3, 0.3, 0.2)  # how the trials share the training time
    budget_stage_weights: tuple[float, float] = (0.3, 0.7)  # the tightest budget's, before and after it is retimed
    min_training_factor: float = 1.5  # times a trial's overhead; stages that would train for less are merged
    min_last_training_factor: float = 0.25  # the same for the last stage, which is dropped
    first_overhead_factor: float = 2.0  # times the seconds of the first probes: the overhead, until it is measured
    min_step: float = 0.93  # the largest latency factor that counts as a new architecture
    exploration_step: float = 0.8  # the same on the best passing trial, before the last stage
    max_step: float = 0.45  # the smallest factor on the fastest latency tried so far
    max_resolution_gain: float = 1.8  # the largest latency factor that a higher resolution is used for

    # Divergence is modelled as scale * (depth + depth_offset) ** depth_exponent / (steps + step_offset) **
    # step_exponent, where depth is -log(latency ratio). Each exponent has a prior mean and standard deviation.
    depth_exponent: tuple[float, float] = (1.6, 0.4)
    step_exponent: tuple[float, float] = (0.35, 0.2)
    optimistic_step_exponent: float = 0.75  # two deviations above the mean
    depth_offset: float = 0.2  # quantization alone has some divergence
    step_offset: float = 30.0  # the refit after pruning is worth some steps
    log_divergence_noise: float = 0.15  # of the latest trial around the model; it doubles for each earlier one
    resolution_step_fraction: float = 0.7  # of the training steps that still count at a higher resolution

    # The fraction of the largest passing divergence to aim at: after a pass, before one, and at the last chance.
    divergence_margins: tuple[float, float, float] = (0.92, 0.75, 0.55)


@dataclass(frozen=True)
class CandidateConfig:
    """How to reach a latency ratio."""

    first_time_fraction: float = 0.04  # of the search's time, for comparing architectures in the first trial
    time_fraction: float = 0.015  # the same for later trials
    resolution_fraction: float = 0.62  # of the log latency ratio, in the first architecture tried
    depth_fractions: tuple[float, ...] = (0.25, 0.5)  # of the rest, for residual blocks
    activation_fraction: float = 0.8  # of the latency of smooth activations and gates, to remove
    area_exponent: float = 0.85  # latency grows with this power of the pixel count
    resolution_loss_weight: float = 0.8  # extra, since training recovers less of a lower resolution's loss
    recovery_steps: int = 300  # with fewer steps to come, that weight falls in proportion
    latency_tolerance: float = 1.12  # times the target; more than the cost model's error
    budget_tolerance: float = 1.03  # the same for a latency budget; within its margin
    probe_samples: int = 96
    dense_probe_samples: int = 32
    probe_elements: int = 2**26  # input values in all of a probe's samples

    # The first trial is where an untrained probe's disagreement with the teacher is a multiple of the limit.
    first_probe_ratio: float = 0.5
    resolution_disagreement_factor: float = 2.5
    width_disagreement_factor: float = 6.0


@dataclass(frozen=True)
class RecoveryConfig:
    """How to train a candidate."""

    step_cost: float = 10.0  # on a CPU, a training sample takes about this many times its int8 latency
    accelerator_step_rate: float = 10.0  # steps a second; both are only used until a trial has measured it
    full_rate_steps: int = 300  # a shorter run gets a lower learning rate, in proportion
    min_rate_fraction: float = 0.25
    frozen_fraction: float = 0.3  # of the multiply-adds, from the input on, in a short run
    long_run_steps: int = 2500
    heavy_multiply_adds: float = 1.5e9  # a heavier model trains on smaller batches, for more steps and less memory
    heavy_batch_size: int = 16
    min_steps: int = 100  # a run with fewer trains on smaller batches
    min_batch_size: int = 16  # smaller batches make BatchNorm too noisy
    race_time_fraction: float = 0.06  # of the search's time, for comparing activations by training
    race_steps: int = 100


@dataclass(frozen=True)
class SearchConfig:
    policy: PolicyConfig = PolicyConfig()
    candidates: CandidateConfig = CandidateConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    max_stored_checkpoints: int = 12
    restore_time_fraction: float = 0.2  # of the search's time, for evaluating the checkpoints of earlier runs


CONFIG = SearchConfig()
