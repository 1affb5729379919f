"""What is secret, and who may read a copy."""
