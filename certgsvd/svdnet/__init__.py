"""Networks that are trained in decomposed form, and looks inside a decomposition."""
