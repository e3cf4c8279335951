"""The step loop: schedule, run, hand out results."""
