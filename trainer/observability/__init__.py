"""The console, the metrics, the trackers and the timers."""
