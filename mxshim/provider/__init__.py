"""The provider: operators written in Python, served through the C entry points of ABI 11."""
