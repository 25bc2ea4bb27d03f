"""Clustering of near-duplicate samples by their signatures.

No fixed distance separates duplicates from similar samples: two photos of different trousers are closer than two frames
of a panning video. So a single-linkage cluster is a group if its members are almost equal, or if they are similar and
much closer to each other than to any other sample. Distances are relative: about 1 for unrelated samples.
"""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import DisjointSet, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import squareform
from torch import Tensor

UNKNOWN_CLASS = -1

_EQUAL_DISTANCE = 0.06
_SIMILAR_DISTANCE = 0.4
# The ratio of a cluster's longest link to its distance from any other sample must be below base ** (1 / size), since a
# large isolated cluster is less likely to arise by chance than an isolated pair.
_ISOLATION_BASE = 0.03
_MAX_ISOLATION_RATIO = 0.65
_MIN_SCALE = 0.3  # of a signature's norm; bounds the magnification of differences when all samples are alike
_MAX_CLASS_FRACTION = 1 / 2
_MAX_DATA_FRACTION = 1 / 8
_MIN_UNRESOLVED_SIZE = 32
_LEAF_SIZE = 512
_TREE_COUNT = 4


def get_class_indices(labels: Tensor | None, sample_count: int) -> np.ndarray:
    """Return `labels` if they are class indices, and otherwise `UNKNOWN_CLASS` for each sample."""
    if labels is None or labels.is_floating_point() or labels.numel() != sample_count:
        return np.full(sample_count, UNKNOWN_CLASS)
    return labels.flatten().numpy()


def link_near_duplicates(signatures: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return index pairs, of shape (pair count, 2), whose connected components are the groups of near-duplicates.

    `classes` has the class index of each sample, or `UNKNOWN_CLASS`. A zero signature matches nothing.
    """
    comparable = np.flatnonzero(signatures.any(axis=1))
    if len(comparable) < 2:
        return np.empty((0, 2), np.int64)
    pairs, distances = _build_spanning_tree(signatures[comparable])
    return comparable[pairs[_select_links(pairs, distances, classes[comparable])]]


def label_components(sample_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the connected component of each sample, numbered in order of first occurrence."""
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(sample_count, sample_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _build_spanning_tree(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs and ascending distances of an approximate minimum spanning forest.

    Only samples in the same leaf of a random projection tree are compared, so each sample costs a fixed number of
    comparisons.
    """
    norms = np.linalg.norm(signatures, axis=1)
    # What all samples have in common, such as the background of a fixed camera, does not make two of them duplicates.
    centered = signatures - signatures.mean(axis=0)
    scales = np.clip(np.linalg.norm(centered, axis=1), _MIN_SCALE * norms, norms)
    rng, sample_count = np.random.default_rng(0), len(signatures)
    links = np.concatenate(
        [
            _link_leaf(leaf, centered[leaf], scales[leaf])
            for _ in range(_TREE_COUNT if sample_count > _LEAF_SIZE else 1)
            for leaf in _partition_samples(centered, np.arange(sample_count), rng)
        ]
    )
    links = links[np.argsort(links[:, 2])]
    pairs = links[:, :2].astype(np.int64)
    distinct = np.unique(pairs[:, 0] * sample_count + pairs[:, 1], return_index=True)[1]
    # The weights are ranks from 1, since a sparse graph cannot hold a distance of 0.
    graph = coo_array((distinct + 1.0, tuple(pairs[distinct].T)), shape=(sample_count, sample_count))
    selected = np.sort(minimum_spanning_tree(graph).data).astype(np.int64) - 1
    return pairs[selected], links[selected, 2]


def _partition_samples(signatures: np.ndarray, indices: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(indices) <= _LEAF_SIZE:
        yield indices
        return
    first, second = signatures[rng.choice(indices, 2, replace=False)]
    order = indices[np.argsort(signatures[indices] @ (first - second))]
    split_index = int(len(order) * rng.uniform(1 / 3, 2 / 3))  # varied, so that the trees separate different pairs
    for part in np.split(order, [split_index]):
        yield from _partition_samples(signatures, part, rng)


def _link_leaf(indices: np.ndarray, signatures: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return a (sample index, sample index, distance) row for each merge of single-linkage clustering."""
    products = signatures @ signatures.T
    squared_norms, squared_scales = products.diagonal(), scales**2
    squared = (squared_norms[:, None] + squared_norms - 2 * products) / (squared_scales[:, None] + squared_scales)
    merges = linkage(np.sqrt(squareform(squared, checks=False).clip(0)), "single")
    representatives = indices.tolist()  # one sample of each cluster, by SciPy's cluster number
    for cluster in merges[:, 0].astype(int).tolist():
        representatives.append(representatives[cluster])
    return np.column_stack([np.array(representatives)[merges[:, :2].astype(int)], merges[:, 2]])


def _select_links(pairs: np.ndarray, distances: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return a mask of the spanning forest's links that are inside a group of near-duplicates."""
    parents, sizes, is_mixed = _build_dendrogram(pairs, classes)
    is_root, is_equal = parents < 0, distances < _EQUAL_DISTANCE
    ratios = np.minimum(_ISOLATION_BASE ** (1 / sizes), _MAX_ISOLATION_RATIO)
    is_isolated = (distances < _SIMILAR_DISTANCE) & (is_root | (distances < ratios * distances[parents]))
    # A cluster that has much of a class, or of the data, is a mode of the distribution.
    _, class_indices, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    max_sizes = class_sizes[class_indices] * np.where(classes == UNKNOWN_CLASS, _MAX_DATA_FRACTION, _MAX_CLASS_FRACTION)
    is_group = is_isolated & ~is_mixed & (sizes <= np.maximum(max_sizes[pairs[:, 0]], 2))
    # Many almost equal samples with different labels, as in visual inspection, differ in details that signatures lack.
    is_unresolved = is_equal & is_mixed & (sizes > max(_MIN_UNRESOLVED_SIZE, _MAX_DATA_FRACTION * len(classes)))
    for link in np.flatnonzero(~is_root)[::-1].tolist():
        is_group[link] |= is_group[parents[link]]
        is_unresolved[link] |= is_unresolved[parents[link]]
    return (is_group | is_equal) & ~is_unresolved


def _build_dendrogram(pairs: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Describe the cluster that each link completes.

    Return the link that merges it into a larger cluster (or -1), its size, and whether it has several classes.
    """
    parents, sizes, is_mixed = np.full(len(pairs), -1), np.zeros(len(pairs)), np.zeros(len(pairs), bool)
    clusters = DisjointSet(range(len(classes)))
    last_links: dict[int, int] = {}  # by cluster root
    for link, (first, second) in enumerate(pairs.tolist()):
        children = [last_links.pop(root) for root in (clusters[first], clusters[second]) if root in last_links]
        clusters.merge(first, second)
        parents[children], sizes[link], last_links[clusters[first]] = link, clusters.subset_size(first), link
        is_mixed[link] = classes[first] != classes[second] or any(is_mixed[child] for child in children)
    return parents, sizes, is_mixed
