"""The evaluator, its metrics and the tasks."""
