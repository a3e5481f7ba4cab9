"""The main process's engine: requests, scheduler, cache index and supervisor."""
