"""The memory that a model takes to load and run."""

from __future__ import annotations

from onnxopt.runtime.process import Feed, Runnable, Runtime


def peak_megabytes(like: Runtime, model: Runnable, feed: Feed, threads: int | None) -> float:
    """The peak of a fresh process, less what the runtime takes with no model. On Windows it is 0."""
    if not like.loaded:  # An idle runtime still holds much of what its last models took.
        like.stop()
    with Runtime(like.libraries, like.provider) as runtime:
        idle: int = runtime.call("peak_bytes")
        with runtime.session(model, optimized=True, threads=threads) as session:
            # The second run allocates the planned block, beside what the first left in the arena.
            for _ in range(2):
                session.run(feed)
            peak: int = runtime.call("peak_bytes")
    return (peak - idle) / 1e6
