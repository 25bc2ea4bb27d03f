"""report.json, the summary table and the HTML report."""
