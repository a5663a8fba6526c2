"""What runs the cases and reports on them."""
