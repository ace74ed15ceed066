"""report.html: one or more runs in a page that needs no network."""
