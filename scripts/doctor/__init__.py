"""`doomcut doctor`: checks that prove a job on the machines that will run it. Start at checks.py."""
