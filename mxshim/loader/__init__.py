"""Opening shared libraries, and reading what they register."""
