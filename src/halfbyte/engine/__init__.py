"""Run a written file on integer kernels. Other packages import only `session` and `pieces`."""
