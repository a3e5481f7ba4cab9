class EmulatorError(Exception):
    """A kernel or a recorded step broke a rule, or used something that the emulator does not know."""
