"""The host: loads operator libraries and calls them, as MXNet did."""
