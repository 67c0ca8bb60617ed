"""What people look at: the HTML page about a run, and a model's answers as words and pictures."""
