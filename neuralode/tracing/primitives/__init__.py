"""The operations of which a graph is made."""
