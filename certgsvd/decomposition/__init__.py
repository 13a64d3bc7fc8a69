"""The generalized SVD: its constructions and its lift."""
