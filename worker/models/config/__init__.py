"""A checkpoint's JSON files, parsed and checked."""
