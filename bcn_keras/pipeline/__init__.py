"""The jobs, each a short list of steps from the packages below."""
