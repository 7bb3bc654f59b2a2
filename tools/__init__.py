"""Programs for those who work on qops. No wheel holds them."""
