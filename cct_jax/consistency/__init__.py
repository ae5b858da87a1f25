"""The synthetic temporal-consistency benchmark."""
