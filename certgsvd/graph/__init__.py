"""A small immutable graph of exact operations, with its walker and evaluators."""
