"""`serve`: a run's answers over HTTP, as TF Serving gives them."""
