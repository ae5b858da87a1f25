"""The commands beside `cct`, and their flags."""
