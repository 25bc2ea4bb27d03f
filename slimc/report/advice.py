"""The cause of a missed accuracy limit, and the remedy that follows from it."""

from slimc.ir.subgraph import get_internal_resolution
from slimc.report.export_result import ExportResult

_CONVERGED_LOSS_RATIO = 0.98  # of consecutive epochs


def is_reduced(export: ExportResult) -> bool:
    """Whether the student has fewer parameters or a lower resolution than the original."""
    student, original = export.student, export.original
    is_resized = get_internal_resolution(student) != get_internal_resolution(original)
    return student.parameter_count < original.parameter_count or is_resized


def is_training_harmful(export: ExportResult) -> bool:
    """Whether every trained candidate got worse, and ended over the limit."""
    outcomes, limit = export.training_outcomes, export.constraints.max_drop
    return bool(outcomes and export.training_log) and all(after > max(before, limit) for before, after in outcomes)


def diagnose_accuracy_miss(export: ExportResult) -> str:
    """Return the cause of a drop over `max_drop`, and what to change."""
    constraints, student_drop = export.constraints, export.student_drop
    if student_drop is not None and student_drop <= constraints.max_drop:
        has_rescue = any(step.get("float_layers") for step in export.quantized.history)
        remedy = "more layers" if has_rescue else "the most sensitive layers"
        return (
            f"The cause is int8 rounding, since the float model loses {student_drop:z.2f}. Deploy model.onnx, or keep "
            f"{remedy} in float with the rescue pass or with float_layers of calibrate."
        )
    relaxations = [
        text
        for text, value in (
            ("a smaller --prune", constraints.prune),
            ("a larger --latency-ms", constraints.latency_ms),
            ("a larger --max-size", constraints.max_bytes),
            ("a larger --max-parameters", constraints.max_parameters),
        )
        if value
    ]
    relaxation = " or ".join(relaxations) or "a plan that removes less"
    epoch_losses = [
        sum(entry["losses"].values()) for entry in export.training_log if "losses" in entry and entry["stage"] != "qat"
    ]
    if is_training_harmful(export):
        return f"Training lowered the score, so more time would not help. Try a lower learning rate, or {relaxation}."
    if not epoch_losses and export.training_outcomes:
        return f"No time was left for training. Try a longer --time, or {relaxation}."
    if not epoch_losses:
        return f"The model was changed but not retrained. Add distill to the plan, or try {relaxation}."
    alternative = f", or {relaxation}" if is_reduced(export) else ""
    if len(epoch_losses) < 2 or epoch_losses[-1] < _CONVERGED_LOSS_RATIO * epoch_losses[-2]:
        return f"Training ended before it converged. Try a longer --time (or more steps in the plan){alternative}."
    return f"The training loss had stopped falling, so more time is unlikely to help. Try more data{alternative}."
