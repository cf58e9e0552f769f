"""A dimension's identity: a random id, followed by the time of the restore if a backup created the dimension."""


def build_restored_identity(source_identity: str, time: int) -> str:
    """Return an identity of which `source_identity` is a predecessor, even if the clock has moved back."""
    root, generation = _split_identity(source_identity)
    return f"{root}.{max(time, generation + 1)}"


def is_predecessor(candidate: str, identity: str) -> bool:
    """Return whether both descend from one original dimension, and `identity` was restored later."""
    (candidate_root, candidate_generation), (root, generation) = map(_split_identity, (candidate, identity))
    return candidate_root == root and candidate_generation < generation


def _split_identity(identity: str) -> tuple[str, int]:
    root, _, generation = identity.partition(".")
    return root, int(generation or 0)
