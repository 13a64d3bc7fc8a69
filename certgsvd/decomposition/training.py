from certgsvd.svdnet.training import Schedule, train

__all__ = ["Schedule", "train"]
