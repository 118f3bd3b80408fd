"""A small cluster of network namespaces, with no route out, that changes nothing on the host."""
