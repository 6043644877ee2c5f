"""The advice, and the HTML report around it."""

from .page import Subject, check_report, read_subject, undecided, write_report

__all__ = ["Subject", "check_report", "read_subject", "undecided", "write_report"]
