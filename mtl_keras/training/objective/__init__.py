"""Losses, penalties, metrics and logs."""
