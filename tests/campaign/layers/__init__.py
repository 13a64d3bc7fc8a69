"""Each layer takes a draft and a value, and returns its result, or None where it does not fit."""
