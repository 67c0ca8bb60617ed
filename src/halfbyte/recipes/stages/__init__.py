"""A stage takes a plan, and what else it needs, and returns a new plan."""
