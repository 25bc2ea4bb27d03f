"""Check the inputs against the model's statistics and behaviour, before any training starts.

The first BatchNorm selects the alternatives that are worth running the whole model on. Without one, all of them run.
The sample grows only while an alternative leads.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from slimc.data import DataSplits, Preprocessing, Samples, infer_tensor_shapes
from slimc.driver.input_statistics import compute_batchnorm_mismatch, find_first_batchnorm
from slimc.driver.preprocessing_alternatives import (
    convert_inputs,
    format_options,
    list_alternatives,
    swap_channel_order,
)
from slimc.errors import InputError
from slimc.evaluation.evaluator import EvaluationResult, Evaluator, Runner, compute_batch_size
from slimc.evaluation.tasks import Classification, Outputs, Task
from slimc.frontend.model_metadata import LoadedModel
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module, get_shape
from slimc.ir.ops.layers import WEIGHTED_LAYERS
from slimc.plan import Plan

logger = logging.getLogger(__name__)

_MIN_SAMPLES, _MAX_SAMPLES = 16, 256
_SCREENING_COST = 5e10  # multiply-adds of the first round, over all alternatives
_COST_PER_OUTPUT = 100  # of the memory traffic, normalization and activation, in multiply-adds
_CHUNK_ELEMENTS = 2**18  # larger batches overflow the CPU cache
_FINALIST_COUNT = 2
_MIN_MISMATCH = 0.05  # sampling noise and augmentation explain a lower BatchNorm mismatch
_SUSPECT_RATIO, _DECISIVE_RATIO = 2.0, 10.0  # of the current BatchNorm mismatch to an alternative's
_MAX_DECISIVE_MISMATCH = 0.1  # a higher one may only be the closest fit to images from another domain
_MIN_SCORE_GAIN, _MIN_Z_SCORE = 3.0, 3.0
_MIN_INFORMATION_GAIN = 0.15  # as a fraction of the highest possible information


@dataclass(frozen=True)
class _Comparison:
    """An alternative's lead over the current preprocessing. A `lead` of 1 is the least that counts as a mismatch."""

    alternative: Preprocessing
    lead: float
    is_significant: bool
    description: str


def check_preprocessing(graph: Graph, loaded: LoadedModel, data: DataSplits, task: Task, plan: Plan) -> DataSplits:
    """Return `data` with its `preprocessing_source`. Raise `InputError` if other settings clearly fit `graph` better.

    `graph` must have its BatchNorms unfolded.
    """
    if data.preprocessing is None:
        return data
    data = replace(data, preprocessing_source=_describe_source(loaded, plan))
    assert data.preprocessing is not None
    use_val = len(data.val) >= min(len(data.train), _MAX_SAMPLES // 2) or data.val.labelled > data.train.labelled
    samples = data.val if use_val else data.train
    if (
        plan.trust_preprocessing
        or data.kind == "synthetic"
        or len(samples) < _MIN_SAMPLES
        or [len(shape) for shape in graph.signature.input_shapes] != [4]
        or infer_tensor_shapes(plan.data, 1) is not None  # float tensors are never preprocessed
    ):
        return data
    samples = samples.select_subset(torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).numpy())
    samples = samples if data.kind == "labelled" else samples.drop_labels()
    with torch.random.fork_rng(devices=[]):
        mismatch = _find_mismatch(graph, samples, task, data.preprocessing, loaded.preprocessing)
    if mismatch is None:
        return data
    defaults = loaded.preprocessing or Preprocessing()
    raise InputError(
        f"The preprocessing ({format_options(data.preprocessing, defaults)}; {data.preprocessing_source}) does not "
        f"fit the model. Use {format_options(mismatch.alternative, defaults)}: {mismatch.description}. "
        "If deployment does use the current settings, pass --trust-preprocessing."
    )


def _describe_source(loaded: LoadedModel, plan: Plan) -> str:
    default_source = loaded.preprocessing_source or "ImageNet's, assumed"
    if not plan.preprocessing:
        return default_source
    if isinstance(plan.preprocessing, Preprocessing) or {"mean", "std"} <= set(plan.preprocessing):
        return "as given"
    return f"{', '.join(plan.preprocessing)} as given; otherwise {default_source}"


def _find_mismatch(
    graph: Graph, samples: Samples, task: Task, current: Preprocessing, stated: Preprocessing | None
) -> _Comparison | None:
    """Return the alternative that clearly fits `graph` better than `current`, if any. `samples` are shuffled."""
    (images,) = samples.read_batch(range(min(len(samples), max(8, compute_batch_size(graph, 128, 2**23))))).inputs
    images = images.contiguous()
    norm_node = find_first_batchnorm(graph)
    alternatives = list_alternatives(current, stated, images, both_orders=norm_node is not None)
    ratios: dict[Preprocessing, float] = {}
    decisive_option = None
    if norm_node is not None:
        mismatch = compute_batchnorm_mismatch(graph, norm_node, images)
        logger.debug("BatchNorm mismatch of the current preprocessing: %.3g", mismatch)
        if not mismatch >= _MIN_MISMATCH:
            alternatives = []
        for option in alternatives:
            inputs = convert_inputs(images, current, option)
            ratios[option] = mismatch / max(compute_batchnorm_mismatch(graph, norm_node, inputs), 1e-3)
        ranked = sorted(alternatives, key=lambda option: -ratios[option])[: _FINALIST_COUNT + 1]
        alternatives = [option for option in ranked if ratios[option] >= _SUSPECT_RATIO]
        required_ratio = min(max(_DECISIVE_RATIO, mismatch / _MAX_DECISIVE_MISMATCH), _DECISIVE_RATIO**2)
        if alternatives and ratios[ranked[0]] >= required_ratio:
            decisive_option, alternatives = ranked[0], ranked[:1]
        logger.debug("Ratios to the alternatives' mismatch: %s", [round(ratios[option], 1) for option in ranked])
        if samples.labelled and images.shape[1] > 1 and not alternatives:
            # The statistics of images without a colour cast are the same in both channel orders.
            swapped = swap_channel_order(current)
            swapped_mismatch = compute_batchnorm_mismatch(graph, norm_node, convert_inputs(images, current, swapped))
            alternatives = [swapped] if swapped_mismatch < max(mismatch, _MIN_MISMATCH) else []
    if not alternatives:
        return None

    sample_count = max(4, int(_SCREENING_COST / _estimate_sample_cost(graph) / (len(alternatives) + 1)))
    if norm_node is not None:  # the BatchNorm has already screened the alternatives
        sample_count = min(sample_count, 2 * _MIN_SAMPLES)
    max_sample_count = min(len(samples), _MAX_SAMPLES)
    while alternatives:
        sample_count = min(sample_count, max_sample_count)
        subset = samples.select_subset(range(sample_count))
        comparisons = _compare_alternatives(graph, subset, task, current, alternatives, norm_node is not None)
        logger.debug("Leads on %d samples: %s", sample_count, [round(x.lead, 2) for x in comparisons])
        decisive = [x for x in comparisons if x.alternative == decisive_option and x.lead > -1]
        leaders = sorted((x for x in comparisons if x.lead >= 1), key=lambda x: -x.lead)[:_FINALIST_COUNT]
        if sample_count >= _MIN_SAMPLES and (
            best := next(iter(decisive + [x for x in leaders if x.is_significant]), None)
        ):
            evidence = [best.description] if best.lead > 0 else []
            if (ratio := ratios.get(best.alternative, 0)) >= _SUSPECT_RATIO:
                evidence.insert(0, f"the inputs are {ratio:,.0f} times closer to the first BatchNorm's statistics")
            return replace(best, description=", and ".join(evidence))
        if sample_count == max_sample_count:
            break
        remaining = {x.alternative for x in leaders}
        alternatives = [x for x in alternatives if x in remaining or x == decisive_option]
        sample_count *= 4
    return None


def _compare_alternatives(
    graph: Graph,
    samples: Samples,
    task: Task,
    current: Preprocessing,
    alternatives: list[Preprocessing],
    has_batchnorm: bool,
) -> list[_Comparison]:
    """Compare by score if `samples` have labels, else by confidence if `task` is classification."""
    if not samples.labelled and not isinstance(task, Classification):
        return [_Comparison(option, 0.0, False, "") for option in alternatives]
    evaluator = Evaluator(samples, task, graph, _create_runner(graph, current, current))
    comparisons = []
    for option in alternatives:
        result = evaluator.evaluate_model(_create_runner(graph, current, option))
        if result.accuracy is not None:
            description = (
                f"the model scores {result.accuracy:.1f} instead of {evaluator.original.accuracy:.1f} "
                f"on {len(samples)} samples"
            )
            # With a wrong class order, an alternative that destroys the inputs scores higher by guessing.
            is_guessing = evaluator.metric_task.describe_chance_level(result.decoded_outputs, evaluator.labels)
            is_significant = -result.drop > _MIN_Z_SCORE * result.standard_error and not is_guessing
            comparisons.append(_Comparison(option, -result.drop / _MIN_SCORE_GAIN, is_significant, description))
        elif isinstance(evaluator.metric_task, Classification):
            information, current_information = (
                _compute_information(evaluator.metric_task, x) for x in (result, evaluator.original)
            )
            gains = information - current_information
            if not has_batchnorm and gains.mean() >= _MIN_INFORMATION_GAIN:
                # A higher input gain makes any ReLU network more confident, but on negative images just as much.
                control = evaluator.evaluate_model(_create_runner(graph, current, option, negative=True))
                control_gains = information - _compute_information(evaluator.metric_task, control)
                gains = min(gains, control_gains, key=lambda values: float(values.mean()))
            standard_error = float(gains.std()) / math.sqrt(len(gains))
            is_significant = float(gains.mean()) - _MIN_Z_SCORE * standard_error > _MIN_INFORMATION_GAIN / 2
            description = (
                f"the model's confidence is {information.mean():.0%} instead of {current_information.mean():.0%} "
                f"on {len(samples)} samples"
            )
            lead = float(gains.mean()) / _MIN_INFORMATION_GAIN
            comparisons.append(_Comparison(option, lead, is_significant and result.agreement < 90, description))
        else:
            comparisons.append(_Comparison(option, 0.0, False, ""))
    return comparisons


def _create_runner(graph: Graph, current: Preprocessing, option: Preprocessing, negative: bool = False) -> Runner:
    """Return a runner that takes inputs made with `current`, and gives `graph` those of `option`."""

    @torch.no_grad()
    def run(inputs: Sequence[Tensor]) -> Outputs:
        images = convert_inputs(inputs[0], current, option).contiguous()
        if negative:
            images = images.amax((2, 3), keepdim=True) + images.amin((2, 3), keepdim=True) - images
        chunks = images.split(max(1, _CHUNK_ELEMENTS // images[0].numel()))
        return [torch.cat(parts) for parts in zip(*(map(torch.atleast_1d, graph(x)) for x in chunks), strict=True)]

    return run


def _compute_information(task: Classification, result: EvaluationResult) -> Tensor:
    """Return each prediction's KL divergence from the mean prediction, scaled to a mean of at most 1.

    Unlike the top probability, it is 0 for a model that saturates on one class for every image.
    """
    probabilities = task.compute_logits(list(result.decoded_outputs)).nan_to_num().softmax(1)
    ratios = probabilities / probabilities.mean(0).clamp(min=1e-20)
    return torch.xlogy(probabilities, ratios).sum(1) / math.log(min(probabilities.shape))


def _estimate_sample_cost(graph: Graph) -> int:
    layers = graph.find_module_nodes(*WEIGHTED_LAYERS)
    return 1 + sum(math.prod(get_shape(x)) * (get_module(x).weight[0].numel() + _COST_PER_OUTPUT) for x in layers)
