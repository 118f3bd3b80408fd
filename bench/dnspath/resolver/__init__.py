"""Stub resolvers as state machines, with no sockets and no clock, and the files that configure them."""
