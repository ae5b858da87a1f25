"""The shipped configs, which `cct --config=NAME` finds by name."""
