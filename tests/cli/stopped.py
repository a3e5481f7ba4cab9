class Stopped(Exception):
    """The command ended without serving. The message is all that it printed and logged."""

    def __init__(self, text, status):
        super().__init__(text)
        self.status = status
