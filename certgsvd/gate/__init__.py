"""Requirements on models, read from a TOML file and decided with the least work."""
