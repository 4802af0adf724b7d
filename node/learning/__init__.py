"""The torch thread: the experiment, the learner, and the worker that does the protocol's jobs."""
