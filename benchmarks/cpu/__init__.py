"""Speed, memory and endurance of the main process and of CPU ranks."""
