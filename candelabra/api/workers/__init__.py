"""The threads that do a request's slow work, so that the event loop and other requests need not wait."""
