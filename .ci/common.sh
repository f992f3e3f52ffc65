# What the scripts here share. Source it from the repository's root.

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Added to the compiler's flags for C and C++ alike. build.py gives -Wall -Wextra to everyone.
export CPPFLAGS=-Werror

# Prints the path of a new copy of the sources, so that a build leaves the checkout alone.
copy_of_sources() {
  local copy
  copy=$(mktemp -d -p "$work")
  cp -r build.py csrc mxshim pyproject.toml LICENSE README.md "$copy"
  rm -rf "$copy"/mxshim/*.so "$copy/mxshim/include" "$copy/mxshim/builder/entry_points"
  echo "$copy"
}
