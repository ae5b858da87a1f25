"""A trained model, and its rollouts over the devices."""
