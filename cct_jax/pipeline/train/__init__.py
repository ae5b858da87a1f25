"""`--mode=train`: where it starts, what it is fed, its loop and what it records."""
