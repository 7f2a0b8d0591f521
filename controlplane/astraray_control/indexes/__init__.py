"""Views of the state that are kept current change by change, so that no decision has to read the whole fleet."""
