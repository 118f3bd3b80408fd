"""The stand-in server: a zone, a cache and a forwarder. It imports only the standard library, to start at once."""
