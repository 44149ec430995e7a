"""Running a failed step again, under the tracer."""
