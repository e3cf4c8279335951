"""What every device offers, and what several share."""
