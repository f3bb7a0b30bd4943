"""Starts and monitors a job's workers, directly or under horovodrun, mpirun, srun or torchrun."""
