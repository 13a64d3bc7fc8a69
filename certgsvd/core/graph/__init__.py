"""The graph of a model, and its evaluators: plain, enclosed, and with the errors of an execution."""
