"""Comparing an untrained candidate with the teacher."""

import statistics
from dataclasses import dataclass

import torch

from slimc.evaluation.evaluator import compute_batch_size
from slimc.ir.graph import Graph
from slimc.passes.context import PassContext
from slimc.passes.search.config import CONFIG
from slimc.utils.torch_state import fork_seeded_rng


@dataclass(frozen=True)
class ProbeResult:
    loss: float  # the distillation loss, which ranks architectures much as a short training run would
    disagreement: float  # in points; at least half a sample's


def probe_graph(graph: Graph, context: PassContext) -> ProbeResult:
    """Run `graph` on a few training samples, with batch statistics and no training."""
    trainer, task, config = context.trainer, context.trainer.task, CONFIG.candidates

    @torch.no_grad()
    def measure_outputs() -> list[float]:
        module = trainer.device_config.move_module(graph.copy().module)
        max_count = config.dense_probe_samples if task.dense_prediction else config.probe_samples
        batch_size = compute_batch_size(graph, 32, config.probe_elements // 8)
        losses, agreements = [], []
        with fork_seeded_rng(context.seed):
            samples = torch.randperm(len(trainer.teacher.samples))
            samples = samples[: compute_batch_size(graph, max_count, config.probe_elements)]
            for indices in samples.tensor_split(max(1, len(samples) // batch_size)):
                batch = trainer.teacher.compute_targets(indices.tolist(), None, graph)
                with trainer.device_config.autocast():
                    outputs = module.train(len(indices) > 1)(*batch.inputs)
                losses.append(float(task.compute_soft_loss(outputs, batch.outputs, 4.0).nan_to_num(1e9)))
                sides = ([x.float().cpu() for x in side] for side in (outputs, batch.outputs))
                rows = (task.flatten_per_sample(side, len(indices)) for side in sides)
                agreements += task.compute_sample_agreement(*rows).nan_to_num().tolist()
        disagreement = 1 - statistics.fmean(agreements)
        return [statistics.fmean(losses), 100 * (disagreement if disagreement > 0 else 0.5 / len(agreements))]

    return ProbeResult(*context.journal.load_or_compute(context.journal.compute_key("probe", graph), measure_outputs))
