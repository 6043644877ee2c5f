"""Bringing a trainer's weights to the engines."""
