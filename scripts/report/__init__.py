"""The advice, and the HTML report around it."""
