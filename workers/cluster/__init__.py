"""The single controller: one driver calls groups of workers on Ray."""
