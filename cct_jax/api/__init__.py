"""The functions for a notebook. `cct` reads its configs and runs its stages in the same way."""
