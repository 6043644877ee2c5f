"""`doomcut doctor`, which starts a job's workers and checks that the job will run on their machines."""
