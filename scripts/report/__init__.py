"""## The report

`report.html` is one file without scripts. It opens with the recommendation, and explains each plot and table
where it stands. It quotes a few aborted episodes and every lost success, so share it as you would your logs.
`evaluate`, `run` and `report` write it.
"""

from .page import Subject, check_report, read_subject, undecided, write_report

__all__ = ["Subject", "check_report", "read_subject", "undecided", "write_report"]
