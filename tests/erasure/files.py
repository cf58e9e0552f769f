MARKER = "qzjxWVK"
"""Compression keeps its first occurrence in each block as it is."""


def find_marker_files(*directories):
    paths = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    return list(filter(_has_marker, paths))


def _has_marker(path):
    try:
        return MARKER.encode() in path.read_bytes()
    except FileNotFoundError:  # A running worker has deleted it.
        return False
