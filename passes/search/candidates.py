"""Architectures for a latency ratio: a resolution, blocks and activations, with channel pruning doing the rest."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import Shape, get_qualified_name
from slimc.ir.subgraph import get_internal_resolution
from slimc.passes.analysis.branches import find_gates
from slimc.passes.context import PassContext, append_history
from slimc.passes.pruning.blocks import RemoveBlocks, remove_branches
from slimc.passes.pruning.channels import ChannelPruner, PruneChannels
from slimc.passes.search.config import CONFIG
from slimc.passes.search.probe import ProbeResult, probe_graph
from slimc.passes.search.timing import RatioTimer
from slimc.passes.transforms.activations import UseRelu, find_smooth_activations, replace_with_relu
from slimc.passes.transforms.gates import RemoveGates
from slimc.passes.transforms.resolution import LowerResolution, list_lower_resolutions, resize_graph_input

LEVERS = ("resolution", "depth", "width", "activations")
_CONFIG = CONFIG.candidates


@dataclass(frozen=True)
class _ArchitectureSpec:
    """An architecture without its widths."""

    size: Shape
    blocks: tuple[str, ...] = ()  # to remove
    activations: tuple[str, ...] = ()  # to replace with ReLU, and gates to remove


@dataclass(frozen=True)
class Candidate:
    graph: Graph
    latency_ratio: float
    spec: _ArchitectureSpec


@dataclass(frozen=True)
class CandidateRequest:
    ratio: float
    seconds: float  # for comparing architectures
    step_count: float  # expected of the training that is still to come
    is_first: bool
    is_pruned: bool  # the parent has lost channels in this search
    is_budget: bool  # candidates are timed until they are within `ratio`

    @property
    def is_long(self) -> bool:
        return self.step_count >= CONFIG.recovery.min_steps


class CandidateGenerator:
    """Derives faster architectures from `parent`."""

    def __init__(
        self,
        parent: Graph,
        context: PassContext,
        levers: tuple[str, ...],
        pruning: PruneChannels,
        timer: RatioTimer,
    ) -> None:
        self._parent, self._context, self._levers, self._pruning = parent, context, levers, pruning
        self._timer, self._parent_ratio = timer, timer.measure_ratio(parent)
        lower_sizes = list_lower_resolutions(parent) if "resolution" in levers else ()
        self._sizes = [get_internal_resolution(parent), *lower_sizes]
        self._can_prune, self._resolution_weight = "width" in levers, 0.0
        self._graphs: dict[_ArchitectureSpec, Graph | None] = {}
        self._probes: dict[Graph, ProbeResult] = {}
        self._pruner: tuple[_ArchitectureSpec, ChannelPruner] | None = None  # the latest only: its statistics are large

    def find_first_ratio(self, max_disagreement: float) -> float:
        """Return the latency ratio from which a short training run should get within `max_disagreement` points.

        It probes lower resolutions, or pruning if there are none, and interpolates a power law between the probes.
        """
        can_resize = self._find_size(math.log(_CONFIG.first_probe_ratio), below=self._sizes[0]) != self._sizes[0]
        factor = _CONFIG.resolution_disagreement_factor if can_resize else _CONFIG.width_disagreement_factor
        exponent, depth, points = CONFIG.policy.depth_exponent[0], -math.log(_CONFIG.first_probe_ratio), {}
        for _ in range(2):
            if can_resize:
                size = self._find_size(-depth, below=self._sizes[0])
                graph, depth = self._get_graph(_ArchitectureSpec(size)), -self._estimate_log_ratio(size)
            else:
                graph = self._prune(_ArchitectureSpec(self._sizes[0]), math.exp(-depth)).graph
            points[depth] = depth * (factor * max_disagreement / self._probe(graph).disagreement) ** (1 / exponent)
            depth = min(max(points[depth], depth / 4), 2 * depth)
        return math.exp(-min(math.prod(points.values()) ** (1 / len(points)), 1.5 * max(points)))

    def generate_candidates(self, request: CandidateRequest) -> list[Candidate]:
        """Return the best architecture found in time, then any variant with ReLUs for training to compare."""
        ratio, is_first, stop = request.ratio, request.is_first, self._context.seconds_left - request.seconds
        self._resolution_weight = _CONFIG.resolution_loss_weight * min(1, request.step_count / _CONFIG.recovery_steps)
        log_ratio = math.log(ratio / self._parent_ratio)
        first = _ArchitectureSpec(self._find_size(log_ratio * (_CONFIG.resolution_fraction if self._can_prune else 1)))
        # Resizing alone needs no channel statistics, so it comes first until pruning has beaten it.
        resized = None if request.is_pruned else self._resize_to_ratio(ratio, request.is_budget)
        if resized is None:
            best = self._reach_ratio(self._prune(first, ratio), ratio, _CONFIG.latency_tolerance)
        else:
            best = self._improve(resized, [first], ratio, -math.inf) if is_first or request.is_long else resized
        if best is not resized:
            for direction in (1, -1):
                if best.spec.size == first.size:
                    best = self._improve(best, self._list_resized(best, direction), ratio, stop)
            best = self._improve(best, self._list_shallower(best.spec, ratio), ratio, stop)
        candidates, spec = [best], best.spec
        should_try_relus = not spec.activations and (is_first or self._context.seconds_left > stop)
        if should_try_relus and (activations := self._select_activations(spec, _CONFIG.activation_fraction)):
            candidates.append(self._prune(replace(spec, activations=activations), ratio))
        if request.is_budget:
            candidates = [self._prune(candidate.spec, ratio, verify_latency=True) for candidate in candidates]
            candidates[0] = self._reach_ratio(candidates[0], ratio, _CONFIG.budget_tolerance)
        return candidates

    def _resize_to_ratio(self, ratio: float, is_budget: bool) -> Candidate | None:
        """Return the parent at the resolution that takes it to about `ratio`, or None if there is none."""
        sizes = list_lower_resolutions(self._parent, fine_steps=True) if "resolution" in self._levers else []
        tolerance = 1.0 if is_budget else 1 / CONFIG.policy.min_step
        for size in sizes:
            spec = _ArchitectureSpec(size)
            is_promising = self._parent_ratio * math.exp(self._estimate_log_ratio(size)) <= tolerance * ratio
            if is_promising and (graph := self._get_graph(spec)):
                actual = self._timer.measure_ratio(graph)
                if actual <= min(tolerance * ratio, CONFIG.policy.min_step * self._parent_ratio):
                    return Candidate(graph, actual, spec)
        return None

    def _improve(self, best: Candidate, specs: Iterable[_ArchitectureSpec], ratio: float, stop: float) -> Candidate:
        """Try `specs` in order while each ranks better and more than `stop` seconds are left."""
        specs = iter(specs)
        while self._context.seconds_left > stop and (spec := next(specs, None)):
            candidate = self._prune(spec, ratio)
            is_too_slow = candidate.latency_ratio > _CONFIG.latency_tolerance * ratio
            if is_too_slow and (blocks := self._select_blocks(spec, 1 - ratio / candidate.latency_ratio)):
                candidate = self._prune(replace(spec, blocks=spec.blocks + blocks), ratio)
            if self._compute_rank(candidate, ratio) >= self._compute_rank(best, ratio):
                break
            best = candidate
        return best

    def _reach_ratio(self, best: Candidate, ratio: float, tolerance: float) -> Candidate:
        """Where channel pruning cannot reach `ratio`, simplify activations, remove blocks or lower the resolution."""
        while best.latency_ratio > tolerance * ratio:
            spec, factor = best.spec, ratio / best.latency_ratio
            size = self._find_size(self._estimate_log_ratio(spec.size) + math.log(factor), below=spec.size)
            specs = (
                replace(spec, activations=spec.activations + self._select_activations(spec, 1.0)),
                replace(spec, blocks=spec.blocks + self._select_blocks(spec, 1 - factor)),
                replace(spec, size=size),
            )
            candidates = (self._prune(other, ratio) for other in specs if other != spec)
            faster = next((candidate for candidate in candidates if candidate.latency_ratio < best.latency_ratio), None)
            if faster is None:
                break
            best = faster
        return best

    def _compute_rank(self, candidate: Candidate, ratio: float) -> tuple[float, float]:
        """Return how far `candidate` is too slow, then its loss at equal latency."""
        spec, excess = candidate.spec, candidate.latency_ratio / ratio
        loss = self._get_loss(candidate) * max(excess, 1 / _CONFIG.latency_tolerance)
        loss += self._resolution_weight * self._get_resolution_loss(spec.size)
        return excess if excess > _CONFIG.latency_tolerance else 0.0, loss

    def _get_loss(self, candidate: Candidate) -> float:
        """Return the untrained loss, and log the candidate when it is first probed."""
        if candidate.graph in self._probes:
            return self._probes[candidate.graph].loss
        spec, loss = candidate.spec, self._probe(candidate.graph).loss
        gate_count = sum(gate.name in spec.activations for gate in find_gates(self._parent))
        entry = {"stage": "shape", "ms": candidate.latency_ratio * self._timer.reference_ms, "loss": loss}
        entry |= {"resolution": list(spec.size), "blocks": len(spec.blocks)}
        self._context.trainer.log.append(entry | {"relus": len(spec.activations) - gate_count, "gates": gate_count})
        return loss

    def _probe(self, graph: Graph | None) -> ProbeResult:
        assert graph is not None
        if graph not in self._probes:
            self._probes[graph] = probe_graph(graph, self._context)
        return self._probes[graph]

    def _get_resolution_loss(self, size: Shape) -> float:
        return self._probe(self._get_graph(_ArchitectureSpec(size))).loss if len(self._sizes) > 1 else 0.0

    def _prune(self, spec: _ArchitectureSpec, ratio: float, verify_latency: bool = False) -> Candidate:
        graph = self._get_graph(spec)
        assert graph is not None
        actual = self._timer.measure_ratio(graph)
        if actual > ratio and self._can_prune:
            graph = self._get_pruner(spec).prune_to_latency(ratio, actual, 0.0, verify_latency)
            actual = self._timer.measure_ratio(graph)
        return Candidate(graph, actual, spec)

    def _get_graph(self, spec: _ArchitectureSpec) -> Graph | None:
        """Return the parent with `spec` applied, or None if it does not run at `spec.size`."""
        if spec not in self._graphs:
            graph = self._parent if spec.size == self._sizes[0] else _resize(self._parent, spec.size)
            if graph and spec.activations:
                graph = _simplify_activations(graph, spec.activations, self._context)
            if graph and spec.blocks:
                graph = append_history(remove_branches(graph, spec.blocks), RemoveBlocks(spec.blocks))
            self._graphs[spec] = graph
        return self._graphs[spec]

    def _get_pruner(self, spec: _ArchitectureSpec) -> ChannelPruner:
        if self._pruner is None or self._pruner[0] != spec:
            graph, self._pruner = self._get_graph(spec), None
            assert graph is not None
            self._pruner = spec, ChannelPruner(self._pruning, graph, self._context)
        return self._pruner[1]

    def _estimate_log_ratio(self, size: Shape) -> float:
        return math.log(estimate_resolution_factor(self._sizes[0], size))

    def _find_size(self, log_ratio: float, below: Shape | None = None) -> Shape:
        """Return the usable resolution nearest to `log_ratio`; `below` itself if none is below it."""
        sizes = [size for size in self._sizes if not below or size < below]
        sizes.sort(key=lambda size: abs(self._estimate_log_ratio(size) - log_ratio))
        return next((size for size in sizes if self._get_graph(_ArchitectureSpec(size))), below or self._sizes[0])

    def _list_resized(self, candidate: Candidate, direction: int) -> Iterator[_ArchitectureSpec]:
        spec = candidate.spec
        sizes = self._sizes[self._sizes.index(spec.size) :: direction][1:]
        return filter(self._get_graph, (replace(spec, size=size) for size in sizes))

    def _list_shallower(self, spec: _ArchitectureSpec, ratio: float) -> Iterator[_ArchitectureSpec]:
        log_ratio = min(0.0, math.log(ratio / self._parent_ratio) - self._estimate_log_ratio(spec.size))
        selections = [self._select_blocks(spec, 1 - math.exp(part * log_ratio)) for part in _CONFIG.depth_fractions]
        for blocks in filter(None, dict.fromkeys(selections)):
            yield replace(spec, blocks=spec.blocks + blocks)

    def _select_blocks(self, spec: _ArchitectureSpec, latency_fraction: float) -> tuple[str, ...]:
        if "depth" not in self._levers:
            return ()
        pruner = self._get_pruner(spec)
        saliencies, latency_model = pruner.statistics.branch_saliency, pruner.latency_model
        parts = [(branch.name, saliency, [*branch.nodes, branch.edge[0]]) for branch, saliency in saliencies.items()]
        return _select_least_salient(
            parts, pruner, latency_fraction * latency_model.estimate_total_ms(latency_model.widths)
        )

    def _select_activations(self, spec: _ArchitectureSpec, latency_fraction: float) -> tuple[str, ...]:
        parent = self._parent
        if "activations" not in self._levers or not (find_smooth_activations(parent) or find_gates(parent)):
            return ()
        pruner = self._get_pruner(spec)
        activations, gates = pruner.statistics.relu_saliency, pruner.statistics.gate_saliency
        parts = [(get_qualified_name(node), saliency, [node]) for node, saliency in activations.items()]
        parts += [(gate.name, saliency, [*gate.nodes, gate.edge[0]]) for gate, saliency in gates.items()]
        total_ms = pruner.latency_model.estimate_nodes_ms(node for _, _, nodes in parts for node in nodes)
        return _select_least_salient(parts, pruner, latency_fraction * total_ms)


def estimate_resolution_factor(size: Shape, new_size: Shape) -> float:
    """Return the expected factor on the latency from computing at `new_size` instead of `size`."""
    return float((math.prod(new_size) / math.prod(size)) ** _CONFIG.area_exponent)


def increase_resolution(graph: Graph, search_input: Graph, latency_factor: float) -> Graph:
    """Return `graph` at the higher resolution nearest to `latency_factor`. This keeps its training."""
    size = get_internal_resolution(graph)
    sizes = get_internal_resolution(search_input), *list_lower_resolutions(search_input, fine_steps=True)
    larger_sizes = [other for other in sizes if other > size]
    larger_sizes.sort(key=lambda other: abs(math.log(estimate_resolution_factor(size, other) / latency_factor)))
    return next(filter(None, (_resize(graph, other) for other in larger_sizes)), graph)


def _resize(graph: Graph, size: Shape) -> Graph | None:
    resized = resize_graph_input(graph, size)
    return None if resized is None else append_history(resized, LowerResolution((size[0], size[1])))


def _simplify_activations(graph: Graph, names: tuple[str, ...], context: PassContext) -> Graph:
    if gates := tuple(gate.name for gate in find_gates(graph) if gate.name in names):
        graph = append_history(RemoveGates(gates).run(graph, context), RemoveGates(gates))
    relus = tuple(name for name in map(get_qualified_name, find_smooth_activations(graph)) if name in names)
    return append_history(replace_with_relu(graph, relus), UseRelu(relus)) if relus else graph


def _select_least_salient(
    parts: Iterable[tuple[str, float, Iterable[Node]]], pruner: ChannelPruner, target_ms: float
) -> tuple[str, ...]:
    """Of (name, saliency, nodes) parts, return the names to remove to save about `target_ms`; at least one."""
    timed = [(name, saliency, pruner.latency_model.estimate_nodes_ms(nodes)) for name, saliency, nodes in parts]
    names: list[str] = []
    for name, _, ms in sorted((part for part in timed if part[2] > 0), key=lambda part: part[1] / part[2]):
        if names and ms > 2 * target_ms:
            break
        names.append(name)
        target_ms -= ms
    return tuple(names)
