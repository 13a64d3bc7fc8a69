from certgsvd.svdnet.module import mlp

__all__ = ["mlp"]
