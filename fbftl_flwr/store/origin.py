"""Digests of a run's data and code, which tell whether its results still hold."""

CODE, DATA, SPLIT = "code", "data", "split"

# The other keys are the settings that name weights or a plug-in. None: it could not be digested.
Origin = dict[str, str | None]

SUBJECTS = {CODE: "fbftl-flwr or a library that it uses", DATA: "the data", SPLIT: "the data"}


def what_changed(before: Origin, now: Origin) -> str | None:
    """Why results from `before` cannot be taken for those of `now`, as a clause."""
    if not before:
        return "it was made by an earlier version of fbftl-flwr"
    for key in {**before, **now}:
        subject = SUBJECTS.get(key, f"what {key} names")
        if before.get(key, "") is None or now.get(key, "") is None:
            return f"{subject} may have changed, since its source could not be checked"
        if before.get(key) != now.get(key):
            return f"{subject} has changed"
    return None
