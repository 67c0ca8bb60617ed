"""One recipe for each `--method`."""
