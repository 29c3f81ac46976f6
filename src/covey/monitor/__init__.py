"""Monitoring a run: the diagnosis, the HTML report, and trackers such as TensorBoard."""
