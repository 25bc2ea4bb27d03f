"""The sensitivity analysis that `slimc inspect` prints."""

import time

from slimc.driver import data_setup, model_setup
from slimc.evaluation.evaluator import Evaluator, create_torch_runner
from slimc.passes.analysis.gradient_probe import sample_subset
from slimc.passes.pruning.sensitivity import TRIAL_RATIO, measure_sensitivities
from slimc.plan import Plan
from slimc.report.summary import create_table, format_table
from slimc.utils.device import DeviceConfig
from slimc.utils.progress import Progress

_MAX_SAMPLES = 512
_BAR_WIDTH = 30


def format_sensitivity_table(captured: model_setup.CapturedModel, plan: Plan) -> str:
    notes: list[str] = []
    data, task = data_setup.load_data_and_task(captured, plan, notes)
    device_config = DeviceConfig.from_name(plan.device)
    evaluator = Evaluator(
        sample_subset(data.val, _MAX_SAMPLES, plan.seed),
        task,
        captured.graph,
        create_torch_runner(captured.graph, device_config),
    )
    data_setup.check_baseline_accuracy(evaluator, captured.graph)
    results = measure_sensitivities(captured.graph, evaluator, device_config, Progress(plan.seconds, time.monotonic()))
    if not results:
        return "No channel group can be pruned, so there is no sensitivity to measure."
    table = create_table("Group", "Cut", "Points lost", "Harm", "", "Suggested ratio")
    table.columns[0].overflow = "fold"  # never truncate: users copy the name into a plan
    max_loss_increase = max(entry.loss_increase for entry in results) or 1.0
    for entry in results:
        cells = f"{entry.removed} of {entry.channels}", f"{entry.drop:z.1f}", f"{entry.loss_increase:.2g}"
        table.add_row(
            entry.group, *cells, "#" * round(_BAR_WIDTH * entry.loss_increase / max_loss_increase), f"{entry.ratio:.2f}"
        )
    metric_name = "agreement" if evaluator.labels is None else "accuracy"
    heading = (
        f"Sensitivity of {metric_name} to a {TRIAL_RATIO:.0%} cut, on {len(evaluator.samples)} validation samples:"
    )
    return "\n".join([*notes, *data.notes, heading, format_table(table)])
