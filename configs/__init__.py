"""YAML configs that ship with the package; the commands take them by name."""
