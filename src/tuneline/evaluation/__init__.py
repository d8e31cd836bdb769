"""Hand a model to an evaluation harness and keep its scores."""
