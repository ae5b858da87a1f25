"""`cct-play`: a page on which the keyboard drives a trained model."""
