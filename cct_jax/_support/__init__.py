"""Errors, files, settings and other helpers that know nothing of video."""
