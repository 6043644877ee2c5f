"""doomcut as a plugin of verl: a gate in verl's own tool loop, or our environments in a loop of ours."""
