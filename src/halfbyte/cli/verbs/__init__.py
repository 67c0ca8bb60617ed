"""One file for each verb: its arguments, and how its result is shown."""
