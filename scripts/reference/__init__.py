"""Writes the manual's reference pages from the source. `make reference` runs it in the checkout.

Each file in `pages/` has a page's `title` and its `parts`, in order. A part is one of:

- the dotted name of a module, a class or a function;
- a class's name with a list of the members to show after its fields, and `no constructor` if users never
  call that;
- a table that `tables.TABLES` names, such as `"@settings"`, in quotes.
"""
