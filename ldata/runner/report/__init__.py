"""Shows a data module's data: the summary before step 0, and the preview for a terminal or as a page."""
