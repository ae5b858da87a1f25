"""Recognises footage that a model has seen, also in another form."""
