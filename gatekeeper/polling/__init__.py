"""Asking schedulers and disks about jobs, through managers that run as their accounts."""
