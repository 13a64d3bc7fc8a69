"""The ellipsoid bound: carry a matrix M with ΔΔᵀ ⪯ ‖Δx‖²·M for the live tensors' differences Δ."""
