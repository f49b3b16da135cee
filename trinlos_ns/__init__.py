"""TriNLOS: a triplane network that reconstructs a hidden scene from a transient capture."""
