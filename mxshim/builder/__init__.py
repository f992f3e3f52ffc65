"""Compiling operator libraries against MXNet's SDK."""
