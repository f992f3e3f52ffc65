// The entry points that `mxshim build` links into an operator library.
