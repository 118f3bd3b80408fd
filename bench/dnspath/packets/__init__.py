"""Reading captures, and matching queries to replies."""
