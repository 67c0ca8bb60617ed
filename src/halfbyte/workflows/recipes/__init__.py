"""One recipe per `--method`. Each takes a job and returns the records to write."""
