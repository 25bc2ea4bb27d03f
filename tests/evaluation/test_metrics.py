"""Each task's metric and losses, compared with analytically derived values."""

import math

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from slimc import InputError
from slimc.data.texts import encode_texts
from slimc.evaluation.average_precision import AveragePrecision, match_detections
from slimc.evaluation.box_decoding import BoxDecoder
from slimc.evaluation.metrics import MeanMetric, PerSampleMetric
from slimc.evaluation.tasks import Ctc, Detection, Segmentation, Task

PADDING_ROW = [0, 0, 0, 0, -1, 0]


def create_box(left, kind=0, last=0.0):
    return [left, 0, left + 10, 10, kind, last]


def create_padded_rows(*images):
    return torch.tensor([image + [PADDING_ROW] * (4 - len(image)) for image in images], dtype=torch.float32)


def test_average_precision_on_known_boxes_matches_formula():
    labels = create_padded_rows([create_box(0), create_box(20)], [create_box(0, 1)])
    # Class 0: a true positive, a false positive at IoU 0.43, a true positive. Class 1: one false positive.
    detections = create_padded_rows(
        [create_box(1, 0, 0.9), create_box(24, 0, 0.8), create_box(20, 0, 0.7), create_box(0, 1, 0.6)], []
    )
    matches = AveragePrecision(detections, labels, 0.25)
    first = (51 + 50 * 2 / 3) / 101
    assert matches.compute_per_class().tolist() == pytest.approx([first, 0])
    assert matches.compute_value() == pytest.approx(first / 2)
    assert matches.sample_scores.tolist() == pytest.approx([2 * 2 / (2 + 4), 0])


@pytest.mark.parametrize("kind", [1, 2], ids=["difficult", "crowd"])
@pytest.mark.parametrize("detections", [[], [create_box(20, 0, 0.9)]])
def test_average_precision_with_ignored_object_is_unchanged(kind, detections):
    assert (
        AveragePrecision(
            create_padded_rows([*detections, create_box(0, 0, 0.5)]),
            create_padded_rows([create_box(0), create_box(20, 0, kind)]),
            0.25,
        ).compute_value()
        == 1
    )


def test_average_precision_without_detections_is_zero():
    assert AveragePrecision(create_padded_rows([]), create_padded_rows([create_box(0)]), 0.25).compute_value() == 0


def test_detection_agreement_with_low_confidence_class_includes_it():
    task, confident_box = Detection(BoxDecoder("columns", (0,), 9, 3)), create_box(0, 0, 0.9)
    original = create_padded_rows(
        [confident_box, create_box(20, 1, 0.2), create_box(40, 0, 0.2), create_box(60, 2, 0.01)]
    )
    assert task.compute_agreement_metric([original], [original]).sample_scores.tolist() == [1]
    assert task.compute_agreement_metric(
        [create_padded_rows([confident_box])], [original]
    ).compute_per_class().tolist() == [1, 0]


def create_random_boxes(seed):
    generator = torch.Generator().manual_seed(seed)
    corners = 50 * torch.rand(6, 8, 2, generator=generator)
    labels = torch.cat(
        [corners, corners + 12, torch.randint(-1, 3, (6, 8, 1), generator=generator), torch.zeros(6, 8, 1)], 2
    )
    detections = labels.repeat(1, 2, 1)
    detections[..., :4] += 2 * torch.randn(6, 16, 4, generator=generator)
    detections[..., 5] = torch.rand(6, 16, generator=generator)
    return detections, labels


@pytest.mark.parametrize("seed", range(8))
def test_average_precision_on_resample_matches_hotcoco(seed):
    detections, labels = create_random_boxes(seed)
    counts = torch.tensor([1] * 6 if seed < 2 else np.random.default_rng(seed).multinomial(6, [1 / 6] * 6))
    library = match_detections(*(side.repeat_interleave(counts, 0) for side in (detections, labels)))
    library.accumulate()
    precision = np.array(library.eval["precision"])
    actual = AveragePrecision(detections, labels, 0.25).compute_weighted(counts[None].double()).nanmean()
    assert float(actual) == pytest.approx(precision[precision >= 0].mean(), abs=2e-3)


def test_standard_error_with_paired_bootstrap_matches_formula():
    before = MeanMetric((torch.rand(400) < 0.5).float())
    after = MeanMetric(before.sample_scores * (torch.rand(400) < 0.9))
    assert PerSampleMetric.compute_standard_error(after, before) == pytest.approx(
        after.compute_standard_error(before), rel=0.15
    )
    assert after.compute_standard_error(before) < after.compute_standard_error(None) * 0.6
    assert (
        AveragePrecision(*create_random_boxes(0), 0.25).compute_standard_error(
            AveragePrecision(*create_random_boxes(0), 0.25)
        )
        == 0
    )


@pytest.mark.parametrize("seed", range(4))
def test_box_decoder_with_early_exit_matches_full_nms(seed):
    torch.manual_seed(seed)
    corners = (10 + 60 * seed) * torch.rand(1, 80, 2)
    boxes, scores = torch.cat([corners, corners + 20], 2), torch.randn(1, 80, 3).softmax(2)
    decoder = BoxDecoder("pair", (0, 1), 80, 3, background=True, iou_threshold=0.4, most_detections=5)
    flat, classes = scores[0, :, 1:].flatten(), torch.tensor([1, 2] * 80)
    kept = batched_nms(boxes[0].repeat_interleave(2, 0), flat, classes, 0.4)[:5]
    detections = decoder.decode_detections([boxes, scores])[0, : len(kept)]
    assert (detections[:, 4].tolist(), detections[:, 5].tolist()) == (classes[kept].tolist(), flat[kept].tolist())


def test_detection_loss_and_weights_on_background_anchor_are_small():
    task = Detection(BoxDecoder("columns", (0,), 2, 1))
    teacher = torch.tensor([[[50.0, 50], [50, 50], [20, 20], [20, 20], [0.95, 1e-4]]])

    def compute_loss(row, anchor, value):
        student = teacher.clone()
        student[0, row, anchor] = value
        return float(task.compute_soft_loss([student], [teacher], 4.0))

    assert compute_loss(0, 0, 50) == 0
    assert compute_loss(0, 0, 60) == pytest.approx(0.95**2 * 2 * (0.5 - 0.05), rel=1e-3)  # two edges, each off by half
    assert compute_loss(0, 1, 60) < 1e-6
    missed = 0.95 * math.log(0.95 / 0.5) + 0.05 * math.log(0.05 / 0.5)
    assert compute_loss(4, 0, 0.5) == pytest.approx((0.2 + 0.8 * 0.95**0.5) * missed, rel=1e-3)
    (output_weights,) = task.compute_output_weights([teacher])
    assert output_weights[0, 0, 1] < 1e-3 * output_weights[0, 0, 0] < 1e-3 * output_weights[0, 4, 0]
    (weights,) = task.compute_position_weights([teacher], [(1, 4)], (100, 200))
    assert weights.tolist() == pytest.approx([0.2 + 0.8 * 0.95**2] * 2 + [0.2] * 2, abs=1e-4)


@pytest.mark.parametrize("ignored", [-1, 3, 11, 255])
def test_mean_iou_with_out_of_range_label_ignores_pixel(ignored):
    masks, labels = torch.tensor([[[0, 0, 1, 1, 2, 0]]]), torch.tensor([[[0, 1, 1, 1, 1, ignored]]])
    metric = Segmentation((3, 1, 6), (1, 6)).compute_metric([masks], labels)
    assert metric.compute_per_class().tolist() == pytest.approx([1 / 2, 2 / 4, math.nan], nan_ok=True)
    assert (metric.compute_value(), metric.sample_scores.tolist()) == (0.5, pytest.approx([3 / 5]))


@pytest.mark.parametrize("probabilities", [False, True])
def test_segmentation_with_one_channel_decodes_binary_mask(probabilities):
    logits = torch.tensor([[[[-2.0, 2.0]] * 2]])
    task = Segmentation((1, 2, 2), (4, 4), probabilities=probabilities)
    assert task.decode_outputs([logits.sigmoid() if probabilities else logits])[0].tolist() == [[[0, 0, 1, 1]] * 4]


def test_segmentation_loss_with_ignored_pixels_excludes_them():
    logits = torch.tensor([[[[math.log(3), 9.0]], [[0.0, -9.0]]]])
    loss = Segmentation((2, 1, 2), (1, 2)).compute_label_loss([logits], torch.tensor([[[0, 255]]]))
    assert float(loss) == pytest.approx(-math.log(0.75))


def test_ctc_metric_with_partial_match_scores_zero():
    task = Ctc(5, 4, alphabet=("", "A", "B", "<ok>"))
    steps = torch.tensor([[1, 1, 0, 1, 2], [1, 1, 1, 2, 2], [0, 3, 0, 0, 0], [0, 0, 0, 0, 0]])
    decoded = task.decode_outputs([torch.eye(4)[steps]])
    assert [task.describe_prediction(decoded, row, None) for row in range(4)] == ["AAB", "AB", "<ok>", ""]
    assert task.compute_metric(decoded, encode_texts(["aab", "AAB", "<ok>", "B"])).sample_scores.tolist() == [
        1,
        0,
        1,
        0,
    ]
    assert (
        task.compute_metric(decoded, torch.tensor([[1, 1, 2], [1, 2, 0], [3, -1, -1], [0, 0, 0]])).compute_value() == 1
    )
    with pytest.raises(InputError, match="'A-B' has '-'"):
        task.encode_labels(encode_texts(["A-B"]))


def test_ctc_loss_on_uniform_scores_sums_alignments():
    # Of the 4 alignments of 2 steps, all except blank-blank decode to the symbol.
    assert float(Ctc(2, 2).compute_label_loss([torch.zeros(1, 2, 2)], torch.tensor([[1]]))) == pytest.approx(
        -math.log(0.75)
    )


def test_soft_loss_without_float_outputs_uses_output_device():
    counts = [torch.zeros(2, 3, dtype=torch.long, device="meta")]
    assert Task().compute_soft_loss(counts, counts, 1.0).device.type == "meta"
