"""These tests try each stated limit at its edge and just past it, under a memory cap."""

import resource

MEMORY_CAP = 512 << 20


def capped(service):
    """An allocation past the cap aborts the program, and so fails the test."""
    resource.prlimit(service.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    return service
