"""Starting values for a solve."""
