"""Turns evaluations and runs into what people read: advice, tables, plots and report.html."""
