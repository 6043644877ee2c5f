"""Ways to set a threshold that keeps a recall: three on stored episodes, and one online."""
