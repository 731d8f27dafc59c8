"""StableHLO files. Only `dialects` and `sniffing` can be imported without jax."""
